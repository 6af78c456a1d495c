"""The manual's figures: python benchmarks/plots.py

The last figure is plotted from the README's table, so the two always agree.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import astra_fx

ROOT = Path(__file__).parents[1]
OUTPUT_DIRECTORY = ROOT / "docs" / "images"
SPARSE_COLOR, DENSE_COLOR = "#1f6fb4", "#777777"


def plot_pattern() -> None:
    dense = torch.randn(4, 12, generator=torch.Generator().manual_seed(0))
    sparse = astra_fx.prune_layer(dense, torch.eye(12), method="magnitude")
    figure = Figure(figsize=(10, 2), layout="constrained")
    for axes, weight, title in zip(
        figure.subplots(1, 2), (dense, sparse), ("Dense", "2:4: two of every four are zero"), strict=True
    ):
        axes.imshow(weight != 0, cmap="Blues", vmin=0, vmax=3.5)
        for row, column in torch.cartesian_prod(torch.arange(4), torch.arange(12)).tolist():
            text = f"{weight[row, column]:.1f}" if weight[row, column] else "0"
            axes.text(column, row, text, ha="center", va="center", fontsize=8)
        axes.vlines([3.5, 7.5], -0.5, 3.5, color="black")
        axes.set(title=title, xticks=[], yticks=[], xlabel="inputs", ylabel="outputs")
    figure.savefig(OUTPUT_DIRECTORY / "pattern.png", dpi=100)


def plot_search(steps: int = 1000) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4))
    optimizer, target_weight = (
        torch.optim.AdamW(astra_fx.sparsify(model, steps=steps).parameters(), 3e-3),
        torch.randn(32, 4),
    )
    for x in torch.randn(steps, 64, 32):
        optimizer.zero_grad()
        (model(x) - (x @ target_weight / 6).sin()).square().mean().backward()
        optimizer.step()
    astra_fx.report(model).plot(OUTPUT_DIRECTORY / "search.png")


def plot_quality_against_speed() -> None:
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    rows = re.findall(
        r"^\| (.+?) \| ([\d.]+)x \| [\d.]+x \| \d+ \| ([\d.]+)% \|$",
        (ROOT / "README.md").read_text("utf-8").replace("`", ""),
        re.M,
    )
    for index, (name, speedup, accuracy) in enumerate(rows):
        point, color = ((float(speedup), float(accuracy)), DENSE_COLOR if name.startswith("dense") else SPARSE_COLOR)
        axes.scatter(*point, color=color)
        axes.annotate(
            name, point, (0, 8 if index % 2 else -14), textcoords="offset points", ha="center", fontsize=8, color=color
        )
    axes.set(title="DistilBERT on two CPU cores", xlabel="speedup at 8 x 128 tokens", ylabel="accuracy on SST-2, %")
    axes.margins(0.22, 0.5)
    axes.grid(alpha=0.3)
    figure.savefig(OUTPUT_DIRECTORY / "quality-speed.png", dpi=100)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    plot_pattern()
    plot_search()
    plot_quality_against_speed()
