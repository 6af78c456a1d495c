"""The small models and data sets of the training benchmark."""

from __future__ import annotations

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Split = tuple[Tensor, Tensor]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, context_length: int, width: int = 48, depth: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context_length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Residual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.skip = (
            None
            if (in_channels, stride) == (out_channels, 1)
            else nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(x).relu()
        return (x if self.skip is None else self.skip(y)) + self.conv2(self.norm2(self.conv1(y)).relu())


def create_wide_resnet(channels: int, class_count: int, width: int = 8) -> nn.Module:
    """A WideResNet of depth 10, with a strided stem."""
    blocks = Residual(width, width, 1), Residual(width, 2 * width, 2), Residual(2 * width, 4 * width, 2)
    head = (
        nn.BatchNorm2d(4 * width),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, class_count),
    )
    return nn.Sequential(nn.Conv2d(channels, width, 3, 2, 1, bias=False), *blocks, *head).to(
        memory_format=torch.channels_last
    )


@dataclass
class Workload:
    create_model: Callable[[], nn.Module]
    create_optimizer: Callable[[nn.Module, float], torch.optim.Optimizer]
    learning_rate: float
    batch_size: int
    train: Split
    validation: Split
    test: Split


def load_text_workload(train_path: Path, test_path: Path, context_length: int = 32) -> Workload:
    """Return a byte-level workload; non-ASCII bytes are one token. The last 5% of ``train_path`` is for validation."""

    def split_sequences(tokens: Tensor, step: int) -> Split:
        sequences = tokens.unfold(0, context_length + 1, step)
        return sequences[:, :-1], sequences[:, 1:]

    tokens, test_tokens = (torch.tensor(list(path.read_bytes())).clamp(max=127) for path in (train_path, test_path))
    train_length = len(tokens) * 19 // 20
    splits = (
        split_sequences(tokens[:train_length], 1),
        split_sequences(tokens[train_length:], context_length),
        split_sequences(test_tokens, 8 * context_length),
    )

    def create_optimizer(model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.99), weight_decay=0.01, fused=True)

    return Workload(lambda: GPT(128, context_length), create_optimizer, 1e-2, 32, *splits)


def load_image_workload(directory: Path, size: int = 32) -> Workload:
    """Load Fashion-MNIST's four idx files, or ``train/<class>/*`` and ``test/<class>/*`` (or ``val``)."""
    if (directory / "train").is_dir():
        test_directory = directory / ("test" if (directory / "test").is_dir() else "val")
        (x, y), test = _read_image_directory(directory / "train", size), _read_image_directory(test_directory, size)
    else:
        (x, y), test = _read_idx_files(directory, "train"), _read_idx_files(directory, "t10k")
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    validation_indices, train_indices = order[: len(x) // 6], order[len(x) // 6 :]

    def create_optimizer(model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            model.parameters(), learning_rate, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True
        )

    splits = (x[train_indices], y[train_indices]), (x[validation_indices], y[validation_indices]), test
    return Workload(lambda: create_wide_resnet(x.shape[1], int(y.max()) + 1), create_optimizer, 0.1, 64, *splits)


def _read_idx_files(directory: Path, split: str) -> Split:
    pixels, labels = (
        gzip.decompress((directory / f"{split}-{content}-ubyte.gz").read_bytes())
        for content in ("images-idx3", "labels-idx1")
    )
    x = torch.tensor(np.frombuffer(pixels, np.uint8, offset=16)).view(-1, 1, 28, 28)
    return x, torch.tensor(np.frombuffer(labels, np.uint8, offset=8)).long()


def _read_image_directory(directory: Path, size: int) -> Split:
    from PIL import Image, ImageOps

    class_directories = sorted(path for path in directory.iterdir() if path.is_dir())
    suffixes = Image.registered_extensions()
    files = [
        (file, label)
        for label, path in enumerate(class_directories)
        for file in sorted(path.iterdir())
        if file.suffix.lower() in suffixes
    ]
    pixels = np.stack([np.asarray(ImageOps.fit(Image.open(file).convert("RGB"), (size, size))) for file, _ in files])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor([label for _, label in files])


def normalize_inputs(x: Tensor) -> Tensor:
    """Return uint8 pixels as floats around zero, and tokens unchanged."""
    return x.float() / 64 - 1 if x.dtype == torch.uint8 else x
