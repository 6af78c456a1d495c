"""``astra-fx inspect``: verify a sparse model's pattern, or show the pruning plan of a dense model."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from astra_fx.export.verify import verify
from astra_fx.integrations.commands.common import CommandResult
from astra_fx.integrations.commands.example_inputs import create_synthetic_batch
from astra_fx.integrations.commands.json_output import encode_inspect_output
from astra_fx.integrations.hub import resolve_model_directory
from astra_fx.integrations.loading import load_unpacked_model
from astra_fx.integrations.report_format import read_report
from astra_fx.reporting.measure import report
from astra_fx.training.sparsify import sparsify
from astra_fx.verification.result import VerificationResult


def run_command(arguments: Namespace) -> CommandResult:
    """Verify ``MODEL``. The exit code is 1 unless the pattern holds or ``--plan`` is set."""
    if Path(arguments.model).is_file():
        if arguments.plan:
            raise ValueError(f"--plan requires a model directory or hub id, got the file {arguments.model}")
        return _format_verification(verify(arguments.model, arguments.pattern))
    model_directory = resolve_model_directory(arguments.model)
    metadata, model = read_report(model_directory), load_unpacked_model(model_directory)
    pattern = arguments.pattern or metadata.pattern
    result = verify(model, pattern)
    for name in metadata.patterns_by_weight.keys() & set(result.dense):
        result.failures[name] = f"was pruned to {metadata.patterns_by_weight[name]}, and is dense now"
    if not arguments.plan and (result.sparse or result.failures):
        return _format_verification(result)
    inputs = create_synthetic_batch(model, model_directory, 1, 8)
    plan_report = report(
        sparsify(model, pattern, example_inputs=inputs, include=arguments.include, exclude=arguments.exclude)
    )
    exit_code = int(not (result or arguments.plan))
    return CommandResult(encode_inspect_output(result, plan_report), f"{plan_report}\n{result!r}", exit_code)


def _format_verification(result: VerificationResult) -> CommandResult:
    return CommandResult(encode_inspect_output(result), repr(result), int(not result))
