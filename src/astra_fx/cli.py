"""The ``astra-fx`` command. It imports torch only after the arguments are parsed."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import json
import logging
import math
import sys
from collections.abc import Callable, Sequence


def _parse_count(text: str, minimum: int) -> int:
    if not (text.isdecimal() and int(text) >= minimum):
        raise argparse.ArgumentTypeError(f"expected an integer of at least {minimum}, got {text!r}")
    return int(text)


def _create_count_parser(minimum: int) -> Callable[[str], int]:
    return functools.partial(_parse_count, minimum=minimum)


def _parse_max_drop(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (max_drop := float(text.removesuffix("%"))) < math.inf:
            return max_drop
    raise argparse.ArgumentTypeError(f"expected a non-negative number of points, such as 1 or 0.5, got {text!r}")


def create_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands and their options."""
    parser = argparse.ArgumentParser(
        "astra-fx", description="Prune Hugging Face models to 2:4, and evaluate, export and benchmark them."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=name)
        subparser.add_argument(
            "model", metavar="MODEL", help="a Hugging Face model directory, or a hub id as ID[@REVISION]"
        )
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.add_argument("--debug", action="store_true", help="show the traceback of an error")
        return subparser

    prune = add_command("prune", "prune in one shot, and write the checkpoint with an evaluation report")
    evaluate = add_command("eval", "compute task metrics, fidelity to the dense model, or lm-eval-harness metrics")
    inspect = add_command(
        "inspect", "verify a model, safetensors file or ONNX file (exit code 1 unless sparse), or show the plan"
    )
    export = add_command("export", "write a sparse model as ONNX or as a packed file")
    bench = add_command("bench", "compare a model or ONNX file with the dense model in float32, bfloat16 and int8")

    prune.add_argument("--out", required=True, metavar="DIR", help="a new or empty directory; run again to resume")
    dtypes = prune.add_mutually_exclusive_group()
    dtypes.add_argument("--int8", action="store_true", help="also quantize, and write a packed directory")
    dtypes.add_argument("--float8", action="store_true", help="as --int8, in float8 for a GPU")
    prune.add_argument(
        "--rotate",
        type=_create_count_parser(2),
        metavar="N",
        help="learn rotations in blocks of N, such as 64; writes a packed directory",
    )
    prune.add_argument(
        "--max-drop",
        type=_parse_max_drop,
        metavar="X",
        help="limit the drop to X points, or X percent of perplexity, by distilling and then by leaving layers dense",
    )
    prune.add_argument("--eval-data", metavar="SOURCE", help="test examples (default: held out from --data)")
    prune.add_argument(
        "--eval-split", metavar="SPLIT", help="the test split, in --eval-data or in --data (default test)"
    )
    prune.add_argument("--method", default="astra", choices=["astra", "magnitude", "wanda", "sparsegpt", "obs"])
    prune.add_argument(
        "--distill-steps",
        type=_create_count_parser(0),
        metavar="N",
        help="steps of distillation from the dense model (default 0, or 300 where --max-drop needs them)",
    )
    prune.add_argument(
        "--samples",
        type=_create_count_parser(1),
        metavar="N",
        help="calibration examples or token sequences (default: based on the widest layer)",
    )
    prune.add_argument("--offload", action="store_true", help="keep only the current block on the GPU")
    evaluate.add_argument(
        "--samples", type=_create_count_parser(1), metavar="N", help="size of a uniform sample (default up to 100,000)"
    )
    evaluate.add_argument("--tasks", metavar="A,B", help="lm-eval-harness tasks")
    evaluate.add_argument("--task-folder", metavar="DIR", help="a directory of custom lm-eval-harness task definitions")
    inspect.add_argument("--plan", action="store_true", help="show what prune would select, with exit code 0")
    export.add_argument(
        "--out", required=True, metavar="FILE", help="FILE.onnx, or FILE.safetensors for the packed file"
    )
    export.add_argument(
        "--runtime", choices=["onnxruntime"], help="also write the library with which that runtime runs sparse kernels"
    )
    export.add_argument("--compact", action="store_true", help="store the ONNX weights without their zeros")
    export.add_argument("--dtype", choices=["float32", "float16"], help="float16 is for TensorRT")
    bench.add_argument(
        "--batch", type=_create_count_parser(1), default=1, metavar="N", help="examples in the timed batch"
    )
    bench.add_argument(
        "--tokens", type=_create_count_parser(1), default=64, metavar="N", help="sequence length, without --data"
    )
    bench.add_argument("--samples", type=_create_count_parser(1), metavar="N", help="evaluation examples")
    bench.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="dtype of the sparse model")
    bench.add_argument("--no-onnx", action="store_true", help="skip the export for onnxruntime, which takes a minute")
    bench.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes a minute")
    for subparser in (prune, evaluate, export, bench):
        subparser.add_argument(
            "--data",
            metavar="SOURCE",
            help="a text, JSON Lines, CSV or Parquet file, a directory of images or audio, or a dataset as "
            "DIR or ID[:SUBSET]",
        )
        subparser.add_argument("--field", action="append", metavar="A,B", help="the input columns, in order")
        subparser.add_argument("--label", metavar="FIELD", help="the label or target column")
        subparser.add_argument("--split", help="the dataset split (default train for prune, otherwise test)")
        subparser.add_argument(
            "--length",
            type=_create_count_parser(4),
            default=512,
            metavar="N",
            help="maximum tokens per example (default 512)",
        )
    for subparser in (evaluate, bench):
        subparser.add_argument(
            "--dense", metavar="MODEL", help="the model to compare with (default: the one that was pruned)"
        )
    for subparser in (prune, inspect, export, bench):
        subparser.add_argument(
            "--pattern", help="2:4 (the default), 4:8, 60%%, 60%%/row, ...; for prune with --max-drop, also auto"
        )
    for subparser in (prune, inspect):
        subparser.add_argument("--include", action="append", metavar="GLOB", help="only these layers; may be repeated")
        subparser.add_argument(
            "--exclude", action="append", metavar="GLOB", help="leave these layers dense; may be repeated"
        )
    for subparser in (prune, evaluate, bench):
        subparser.add_argument("--device", help="cpu, cuda or cuda:N (default cuda if available)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The exit code is 0, 1 if a check fails, 2 for an error and 130 for an interrupt."""
    arguments = create_parser().parse_args(argv)
    previous_level = logging.root.manager.disable
    try:
        # torchao and the ONNX exporter log warnings that the user cannot act on.
        logging.disable(previous_level if arguments.debug else logging.WARNING)
        with contextlib.redirect_stdout(sys.stderr):
            from astra_fx.integrations import hub

            hub.silence_logging()
            command = importlib.import_module(f"astra_fx.integrations.commands.{arguments.command}")
            result = command.run_command(arguments)
    except KeyboardInterrupt:
        hint = ". The same command resumes." if arguments.command == "prune" else ""
        print(f"astra-fx: interrupted{hint}", file=sys.stderr)
        return 130
    except Exception as error:
        if arguments.debug:
            raise
        print(
            "\n".join([f"astra-fx: {str(error) or type(error).__name__}", *getattr(error, "__notes__", [])]),
            file=sys.stderr,
        )
        return 2
    finally:
        logging.disable(previous_level)
    print(json.dumps(result.json_output, indent=1) if arguments.json else result.text)
    return result.exit_code
