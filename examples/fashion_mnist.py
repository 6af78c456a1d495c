"""A conv net on Fashion-MNIST at 2:4, compared with the same network trained dense.

python examples/fashion_mnist.py DIRECTORY     (the four idx .gz files; Debian's dataset-fashion-mnist has them)
"""

import argparse
import gzip
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import astra_fx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
BATCH_SIZE = 128


def read_idx_file(name: str, header_size: int) -> torch.Tensor:
    data = bytearray(gzip.decompress((args.directory / f"{name}-ubyte.gz").read_bytes()))
    return torch.frombuffer(data, dtype=torch.uint8, offset=header_size)


train_x, test_x = (
    read_idx_file(f"{split}-images-idx3", 16).view(-1, 1, 28, 28) / 128 - 0.5 for split in ("train", "t10k")
)
train_y, test_y = (read_idx_file(f"{split}-labels-idx1", 8).long() for split in ("train", "t10k"))
steps = args.epochs * (len(train_x) // BATCH_SIZE)

for is_sparse in (False, True):
    torch.manual_seed(args.seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(576, 128), nn.ReLU(), nn.Linear(128, 10)),
    ).to(memory_format=torch.channels_last)
    if is_sparse:
        astra_fx.sparsify(model, steps=steps)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    start = time.perf_counter()
    for _ in range(args.epochs):
        for indices in torch.randperm(len(train_x)).split(BATCH_SIZE)[:-1]:
            optimizer.zero_grad()
            F.cross_entropy(model(train_x[indices]), train_y[indices]).backward()
            optimizer.step()
            scheduler.step()
    seconds = time.perf_counter() - start
    if is_sparse:
        print(astra_fx.report(astra_fx.finalize(model)), astra_fx.verify(model), sep="\n")
    with torch.no_grad():
        predictions = torch.cat([model.eval()(x).argmax(1) for x in test_x.split(500)])
    accuracy = (predictions == test_y).float().mean()
    print(f"{'2:4' if is_sparse else 'dense'}: test accuracy {accuracy:.2%}, {seconds:.0f} s")
