"""The ``README.md`` of a pruned directory: what was done, what it cost, and how to load the model."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml  # type: ignore[import-untyped]

from astra_fx.export.packed_format import PACKED_FILE_NAME
from astra_fx.integrations.loading import read_json
from astra_fx.integrations.pipeline_config import MODULES_FILE, get_architecture, infer_pipeline_class_name
from astra_fx.integrations.report_format import REPORT_FILE, PruneReport

MODEL_CARD_FILE = "README.md"
_INHERITED_KEYS = ("license", "license_name", "license_link", "language", "pipeline_tag")
"""The metadata that pruning does not change. The dense model's text and scores would be false for this one."""


def create_model_card(report: PruneReport, model_directory: Path, checkpoint_directory: Path, sizes: str) -> str:
    """Return the card of ``checkpoint_directory``, which was pruned from ``model_directory``.

    Like the report, it has no local path and no example. ``sizes`` describes the size of the weights.
    """
    settings, is_pipeline = report.settings, (checkpoint_directory / MODULES_FILE).is_file()
    is_hub_id = report.dense_model and not report.dense_model.startswith(".")
    base_model = report.dense_model.partition("@")[0] if report.dense_model and is_hub_id else None
    quantized_dtype = "int8" if settings.int8 else "float8" if settings.float8 else None
    metadata = huggingface_hub.ModelCardData(
        **_read_inherited_metadata(model_directory),
        base_model=base_model,
        library_name="sentence-transformers" if is_pipeline else "transformers",
        tags=["astra-fx", "pruned", *filter(None, [quantized_dtype])],
    )
    steps = [
        f"Pattern `{settings.pattern}` on {report.weight_report.coverage:.0%} of the weights, by the method "
        f"`{settings.method}`, from {report.calibration.example_count:,} calibration examples.",
        settings.rotation_block_size and f"Learned rotations in blocks of {settings.rotation_block_size}.",
        settings.distill_steps and f"Distillation from the dense model for {settings.distill_steps:,} steps.",
        quantized_dtype and f"Quantization to {quantized_dtype}.",
        f"{sizes}.",
    ]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {base_model or 'A model'}, pruned with astra_fx",
        "\n".join(f"- {step}" for step in steps if step),
        "## Quality",
        *_describe_quality(report),
        "## Usage",
        *_describe_usage(checkpoint_directory, is_pipeline=is_pipeline),
        f"`{REPORT_FILE}` has all settings and each layer's error. The dense model's license and limitations apply.",
    ]
    return "\n\n".join(sections) + "\n"


def _read_inherited_metadata(model_directory: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):  # The card is optional, and may be malformed.
        text = (model_directory / MODEL_CARD_FILE).read_text("utf-8-sig")
        metadata = huggingface_hub.RepoCard(text).data.to_dict()
        return {key: metadata[key] for key in _INHERITED_KEYS if key in metadata}
    return {}


def _describe_quality(report: PruneReport) -> list[str]:
    if not report.deltas:
        return ["Not measured: there were too few examples for a test split."]
    return [
        f"Task: {report.task_name}. Measured on held-out data, with 95% confidence intervals:",
        "\n".join(f"- {delta} (n = {delta.after.example_count:,})" for delta in report.deltas),
        *(["**This model exceeds the accuracy-drop threshold.**"] if report.exceeds_drop_threshold else []),
    ]


def _describe_usage(directory: Path, *, is_pipeline: bool) -> list[str]:
    read_file = functools.partial(read_json, directory, {})
    if is_pipeline:
        loader, class_name = "sentence_transformer", infer_pipeline_class_name(read_file)
    else:
        loader, class_name = "from_pretrained", get_architecture(read_file("config.json"))
    if (directory / PACKED_FILE_NAME).is_file():
        note = f"The weights are packed: `{class_name}` itself opens them only after `astra_fx.register_quantizer()`."
    else:
        note = f"This is an ordinary checkpoint: `{class_name}` also opens it without astra_fx, at dense speed."
    return [f'```python\nimport astra_fx\n\nmodel = astra_fx.{loader}("DIRECTORY_OR_HUB_ID")\n```', note]
