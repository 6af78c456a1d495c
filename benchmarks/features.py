"""Every call through each interface, for each pattern, on a small and a ten times larger model (Linux).

python benchmarks/features.py [--groups calls loops serving commands] [--patterns 2:4 90% ...] [--widths 320 1024]
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cases
import protocol

from astra_fx.integrations import hub

PATTERNS = ["2:4", "4:8", "90%", "90%/global", "90%/row", "90%/4x4", "50%/channel"]
GROUPS = {
    "calls": cases.create_call_cases,
    "loops": cases.create_loop_cases,
    "serving": cases.create_serving_cases,
    "commands": cases.create_command_cases,
}


class Result(NamedTuple):
    seconds: float
    baseline_seconds: float
    megabytes: float


def measure_case(run: Callable[[Any], object], case: cases.Case) -> tuple[float, float]:
    """Return the minimum time of ``run``, and the peak memory in MiB that its first call adds to this process."""
    times, added_megabytes = [], 0.0
    for repeat in range(case.repeats):
        case_input = case.setup()
        gc.collect()
        if not repeat:
            ctypes.CDLL(None).malloc_trim(0)
            protocol.reset_peak_memory()
        initial_megabytes, start = protocol.read_memory_megabytes("VmRSS"), time.perf_counter()
        run(case_input)
        times.append(time.perf_counter() - start)
        added_megabytes = added_megabytes if repeat else protocol.read_memory_megabytes("VmHWM") - initial_megabytes
    return min(times), added_megabytes


def measure_startup() -> None:
    script = (
        "import time, torch; start = time.perf_counter(); from astra_fx import *; print(time.perf_counter() - start)"
    )
    imports = min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(2))
    start = time.perf_counter()
    subprocess.check_output([Path(sys.executable).with_name("astra-fx"), "--help"])
    print(f"importing all of astra_fx after torch: {imports:.2f} s; --help: {time.perf_counter() - start:.2f} s")


def run_group(group: str, width: int, patterns: list[str]) -> dict[tuple[str, str], dict[str, Result]]:
    """Return the results of ``group``, keyed by case name and baseline name, and then by pattern."""
    results: dict[tuple[str, str], dict[str, Result]] = {}
    for pattern in [name for name in patterns if ":" in name or group != "serving"]:
        with tempfile.TemporaryDirectory() as directory:
            for case in GROUPS[group](width, pattern, Path(directory)):
                results_by_pattern = results.setdefault((case.name, case.baseline_name), {})
                seconds, megabytes = measure_case(case.run, case)
                baseline_seconds = (
                    results_by_pattern[patterns[0]].baseline_seconds
                    if results_by_pattern and not case.baseline_varies
                    else measure_case(case.run_baseline, case)[0]
                )
                results_by_pattern[pattern] = Result(seconds, baseline_seconds, megabytes)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--patterns", nargs="+", default=PATTERNS)
    parser.add_argument("--widths", nargs="+", type=int, default=[320, 1024])
    args = parser.parse_args()
    hub.silence_logging()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    measure_startup()
    for group in args.groups:
        if group != "commands":
            run_group(group, 64, args.patterns)  # Imports and compiles.
        for width in args.widths:
            weight_count = sum(parameter.numel() for parameter in cases.create_dense_model(width).parameters())
            print(f"\n{weight_count / 1e6:.1f}M weights: at {args.patterns[0]}, seconds (the baseline's) and added MB;")
            print(f"then the time over the baseline's at {', '.join(args.patterns)}")
            for (name, baseline_name), results in run_group(group, width, args.patterns).items():
                first_result = results[args.patterns[0]]
                memory = "" if group == "commands" else f"{first_result.megabytes:.0f}"
                ratios = "".join(f"{result.seconds / result.baseline_seconds:6.1f}" for result in results.values())
                times = f"{first_result.seconds:7.3f} ({first_result.baseline_seconds:7.3f})"
                print(f"{name:36} {times} {memory:>5} {ratios}  {baseline_name}", flush=True)


if __name__ == "__main__":
    main()
