"""The result type, option parsing, and data and model loading that the commands share."""

from __future__ import annotations

import contextlib
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from astra_fx._utils.memory import offload_blocks
from astra_fx.export.packed_format import PACKED_FILE_NAME
from astra_fx.integrations.data.sources import DataSource
from astra_fx.integrations.loading import load_accelerated_model, load_unpacked_model
from astra_fx.integrations.tasks.base import Example, Task, TaskOptions


class CommandResult(NamedTuple):
    """A command's output for ``--json``, its default text output, and its exit code."""

    json_output: dict[str, Any]
    text: str
    exit_code: int = 0


class DevicePlacement(NamedTuple):
    """The values of ``--device`` and ``--offload``."""

    device: torch.device
    is_offloaded: bool

    def enable_offloading(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which to run ``model``. It does nothing unless ``is_offloaded``."""
        return offload_blocks(model, self.device) if self.is_offloaded else contextlib.nullcontext()


def resolve_device(name: str | None) -> torch.device:
    """Return the device called ``name``. The default is CUDA if it is available, and otherwise the CPU."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"--device {name}: no CUDA device is available")
    return device


def parse_task_options(arguments: Namespace) -> TaskOptions:
    """Return ``--length``, ``--field`` and ``--label``, with lowercase column names."""
    input_columns = tuple(name.strip().lower() for value in arguments.field or () for name in value.split(","))
    return TaskOptions(arguments.length, input_columns, arguments.label and arguments.label.strip().lower())


def create_data_source(name: str | None, split: str) -> DataSource | None:
    """Return the source called ``name``, or None if the option is unset. Raises if it is a missing file."""
    source = DataSource(name, split) if name else None
    if source:
        source.check_exists()
    return source


def read_examples(task: Task, source: DataSource, max_count: int) -> list[Example]:
    """Return up to ``max_count`` examples, and append to ``source.notes`` if they are a sample."""
    examples, total_count = task.sample_examples(source, max_count)
    if not examples:
        raise ValueError(f"{source.name} is empty, or all its texts are blank")
    if len(examples) < total_count:
        source.notes.append(
            f"read a uniform sample of {len(examples):,} of the {total_count:,} examples in {Path(source.name).name}"
        )
    return examples


def load_serving_model(model_directory: Path, device: torch.device) -> Any:
    """Load a model on ``device`` with the numerics of serving: a packed int8 checkpoint runs on int8 kernels."""
    if (model_directory / PACKED_FILE_NAME).is_file():
        return load_accelerated_model(model_directory, device)
    return load_unpacked_model(model_directory, torch.float32 if device.type == "cpu" else None).to(device)


def join_lines(*sections: Iterable[Any]) -> str:
    """Return one line for each item of ``sections``."""
    return "\n".join(str(item) for section in sections for item in section)
