"""``astra-fx export``: write an ONNX file or a packed file, according to the suffix of ``--out``."""

from __future__ import annotations

import shutil
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from astra_fx._utils.atomic_write import atomic_write
from astra_fx.export.checkpoint import save
from astra_fx.export.onnx.graph_io import create_dynamic_shapes
from astra_fx.integrations.commands.common import CommandResult, create_data_source, parse_task_options, read_examples
from astra_fx.integrations.commands.example_inputs import create_inference_batch, create_synthetic_batch, find_processor
from astra_fx.integrations.commands.json_output import encode_export_output
from astra_fx.integrations.data.sources import DataSource
from astra_fx.integrations.hub import resolve_model_directory
from astra_fx.integrations.loading import MODULES_FILE, load_pipeline, load_unpacked_model
from astra_fx.integrations.pipeline_model import PipelineModel
from astra_fx.integrations.report_format import read_report
from astra_fx.integrations.server_files import find_conflicting_files, write_server_files
from astra_fx.integrations.tasks.base import Batch
from astra_fx.integrations.tasks.registry import create_task
from astra_fx.kernels.onnxruntime.library import find_linker
from astra_fx.serving.writer import export_onnx

_MAX_VERIFICATION_EXAMPLES = 8
"""Number of examples on which onnxruntime's outputs must match the model's."""


def run_command(arguments: Namespace) -> CommandResult:
    """Export ``MODEL`` to ``--out``."""
    output_path, source = Path(arguments.out), create_data_source(arguments.data, arguments.split or "test")
    if output_path.suffix.lower() not in (".onnx", ".safetensors"):
        raise ValueError(f"--out must end in .onnx, or in .safetensors for the packed file, got {output_path}")
    if arguments.runtime:
        if output_path.suffix.lower() != ".onnx":
            raise ValueError(f"--runtime requires an --out that ends in .onnx, got {output_path}")
        if arguments.dtype == "float16":
            raise ValueError("--runtime onnxruntime computes in float32: omit --dtype float16")
        find_linker()
    model_directory = resolve_model_directory(arguments.model)
    pattern, details = arguments.pattern or read_report(model_directory).pattern, ""
    if output_path.suffix.lower() == ".safetensors":
        if output_path.exists() and output_path.resolve().parent == model_directory.resolve():
            raise FileExistsError(f"--out {output_path} is a file of MODEL, which is never overwritten")
        dtype = arguments.dtype and getattr(torch, arguments.dtype)
        save(load_unpacked_model(model_directory, dtype), output_path, pattern=pattern)
    else:
        details = _write_onnx(arguments, model_directory, source, pattern)
    size_bytes = output_path.stat().st_size
    text = f"wrote {output_path} ({size_bytes / 1e6:.1f} MB){details}"
    return CommandResult(encode_export_output(output_path, size_bytes), text)


def _write_onnx(arguments: Namespace, model_directory: Path, source: DataSource | None, pattern: str | None) -> str:
    """Export the model with its server files, and return their description."""
    dtype, output_path = getattr(torch, arguments.dtype or "float32"), Path(arguments.out)
    notes: list[str] = []
    if (model_directory / MODULES_FILE).is_file():
        pipeline, _ = load_pipeline(model_directory, model_kwargs={"dtype": dtype})
        model, processor = pipeline.transformers_model, pipeline.processor
        exported_model = _wrap_pipeline(pipeline, notes)
    else:
        model = exported_model = load_unpacked_model(model_directory, dtype)
        processor = find_processor(model_directory, is_text=False) or find_processor(model_directory, is_text=True)
    traced_batch, *verification_batches = _create_batches(arguments, model, model_directory, source)
    shapes = create_dynamic_shapes(traced_batch)
    options = {"runtime": arguments.runtime, "compact": arguments.compact, "pattern": pattern}
    with atomic_write(output_path) as temporary_path:
        if output_path.resolve().parent != model_directory.resolve():
            notes += _stage_server_files(model.config, processor, temporary_path.parent, arguments)
        export_onnx(
            exported_model, traced_batch, temporary_path, check=verification_batches, dynamic_shapes=shapes, **options
        )
        if names := sorted(file.name for file in temporary_path.parent.iterdir() if file != temporary_path):
            notes.insert(0, f"beside it: {', '.join(names)}")
    summary = f", with inputs {', '.join(traced_batch)}; verified on {'--data' if source else 'synthetic inputs'}"
    return "\n".join([summary, *notes])


def _wrap_pipeline(pipeline: Any, notes: list[str]) -> Any:
    if other_modalities := pipeline[0].modality_config.keys() - {"text", "message"}:
        notes.append(f"the file has the transformer without pooling, since it also takes {other_modalities}")
        return pipeline.transformers_model
    model = PipelineModel(pipeline)
    if model.prompt:
        notes.append(f"put the pipeline's prompt {model.prompt!r} before each text")
    return model


def _stage_server_files(config: Any, processor: Any, staging_directory: Path, arguments: Namespace) -> list[str]:
    """Write the server files unless they would replace different ones, and return the notes for the user."""
    output_directory = Path(arguments.out).parent
    with tempfile.TemporaryDirectory() as directory:
        write_server_files(Path(directory), config, processor)
        if not (names := find_conflicting_files(Path(directory), output_directory)):
            shutil.copytree(directory, staging_directory, dirs_exist_ok=True)
            return []
    conflict = f"{output_directory} has a different {' and '.join(names)}, which export never overwrites"
    if arguments.runtime:
        raise FileExistsError(f"{conflict}: choose another directory for --out, or remove the old files")
    return [f"no config or tokenizer was written: {conflict}"]


def _create_batches(arguments: Namespace, model: Any, model_directory: Path, source: DataSource | None) -> list[Batch]:
    """Return the batch to trace, and then batches of other shapes for the verification."""
    if not source:
        return [create_synthetic_batch(model, model_directory, *shape) for shape in ((2, 8), (3, 13))]
    task = create_task(model, model_directory, parse_task_options(arguments), source)
    examples = read_examples(task, source, _MAX_VERIFICATION_EXAMPLES)
    # The example is repeated, since the exporter specializes a dimension of size 1.
    groups = [[max(examples, key=lambda example: example.size)] * 2]
    groups += [[examples[index] for index in indices] for indices in task.group_by_length(examples, 3)]
    return [create_inference_batch(task, model, group) for group in groups]
