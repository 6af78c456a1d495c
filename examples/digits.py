"""The demo: train a small conv net on scikit-learn's digits to exact 2:4, export it, and run the file."""

import copy
import logging

import onnxruntime
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import astra_fx

STEPS = 400
logging.getLogger("torch.onnx").setLevel(logging.ERROR)
torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.target))
images = torch.tensor(digits.images).float()[order, None] / 16
labels = torch.tensor(digits.target)[order]
(train_x, test_x), (train_y, test_y) = images.split(1400), labels.split(1400)


def train_model(model: nn.Module, title: str) -> nn.Module:
    """Train ``model`` with a standard loop, which has no sparsity-specific code."""
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in trange(STEPS, desc=title):
        indices = torch.randint(len(train_x), (64,))
        optimizer.zero_grad()
        F.cross_entropy(model(train_x[indices]), train_y[indices]).backward()
        optimizer.step()
        scheduler.step()
    return model.eval()


dense = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)),
)
# By default, a run this short uses the eager step, because compilation would take longer than it saves.
sparse = astra_fx.sparsify(copy.deepcopy(dense), steps=STEPS, compile=True)  # The only change to the training code.

train_model(dense, "dense")
train_model(sparse, "2:4 (the step compiles once)")
print(astra_fx.report(astra_fx.finalize(sparse)))

path = astra_fx.export_onnx(sparse, (test_x,), "out/digits.onnx")
session = onnxruntime.InferenceSession(path)
[logits] = session.run(None, {session.get_inputs()[0].name: test_x.numpy()})
print(f"{path}: {astra_fx.verify(path)}")
print(f"dense accuracy:                 {(dense(test_x).argmax(1) == test_y).float().mean():.1%}")
print(f"sparse accuracy in onnxruntime: {(logits.argmax(1) == test_y.numpy()).mean():.1%}")
