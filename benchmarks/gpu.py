"""The GPU benchmark's table and then every GPU test, from a bare checkout, with no network or virtual environment.

python benchmarks/gpu.py [--wheels DIR] [--stages table kernel-tests gpu-tests]

DIR holds wheels of the dependencies that the machine lacks. Each stage has a timeout, and none stops the next.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
PYTEST += ["-n", "auto", "--maxprocesses", "8"] if importlib.util.find_spec("xdist") else []
KERNEL_TESTS = [
    "tests/kernels/cuda/test_kernels.py",
    "tests/kernels/cuda/test_scaling.py",
    "tests/kernels/test_contract.py",
    "tests/inference/test_cuda_lowering.py",
    "tests/inference/test_merging.py",
    "tests/inference/test_torchao_config.py",
    "tests/quantization/test_float8.py",
]
"""They run the CUDA kernels on a GPU if there is one, and otherwise on mocks."""
STAGES = {
    "table": (355, ["benchmarks/gpu_speed.py"]),
    "kernel-tests": (90, [*PYTEST, "-m", "not gpu", *KERNEL_TESTS]),
    "gpu-tests": (150, [*PYTEST, "-m", "gpu"]),
}
"""Each with its timeout in seconds, which add up to under ten minutes."""


def write_dist_info(site_directory: Path) -> None:
    """Write the metadata that an installation would: the version, and the entry point of the compile backend."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    (info := site_directory / f"astra_fx-{project['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: astra-fx\nVersion: {project['version']}\n")
    entry_points = (
        f"[{group}]\n{name} = {target}\n"
        for group, entries in project["entry-points"].items()
        for name, target in entries.items()
    )
    (info / "entry_points.txt").write_text("".join(entry_points))


def run_python(command: list[str], timeout: float, site_directory: Path) -> str:
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(site_directory), os.getenv("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    try:
        exit_code = subprocess.run([sys.executable, *command], cwd=ROOT, env=environment, timeout=timeout).returncode
    except subprocess.TimeoutExpired:
        return "timed out"
    return f"failed with exit code {exit_code}" if exit_code else "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wheels", type=Path)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    arguments, outcomes = parser.parse_args(), {}
    wheels = arguments.wheels
    with tempfile.TemporaryDirectory() as directory:
        write_dist_info(site_directory := Path(directory))
        for wheel in wheels.resolve().glob("*.whl") if wheels else ():
            run_python(
                ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", directory, str(wheel)],
                60,
                site_directory,
            )
        for name in arguments.stages:
            timeout, command = STAGES[name]
            print(f"\n== {name}", flush=True)
            start = time.perf_counter()
            outcomes[name] = f"{run_python(command, timeout, site_directory)} in {time.perf_counter() - start:.0f} s"
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(not all(outcome.startswith("passed") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
