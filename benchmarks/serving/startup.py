"""Seconds from process start to the first answer, and peak memory, for an exported text model beside dense int8.

astra-fx export small --out served/model.onnx --runtime onnxruntime
python benchmarks/serving/startup.py served/model.onnx out/serving/minilm-onnxruntime.onnx

The second file is the baseline that run.py caches. Each run is a new Python process that imports onnxruntime and
tokenizers, loads the files from the page cache, and answers one sentence on two threads. The exit code is 1 unless the
sparse model takes under a second, in no more memory than the baseline.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

MAX_SECONDS = 1.0
SERVER_SCRIPT = """
import resource, sys
import numpy as np, onnxruntime, tokenizers
tokenizer_path, model_path, *library_paths = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
for path in library_paths:
    options.register_custom_ops_library(path)
session = onnxruntime.InferenceSession(model_path, options)
tokenizer = tokenizers.Tokenizer.from_file(tokenizer_path)
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
encoding = tokenizer.encode("How long does the first answer take?")
fields = {"input_ids": encoding.ids, "attention_mask": encoding.attention_mask, "token_type_ids": encoding.type_ids}
session.run(None, {value.name: np.array([fields[value.name]]) for value in session.get_inputs()})
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)
for _ in range(3):
    session.run(None, {value.name: np.resize(fields[value.name], (8, 128)) for value in session.get_inputs()})
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def measure_startup(*paths: Path) -> tuple[float, ...]:
    """Return the seconds to the first answer, and the peak resident megabytes then and after some batches."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", SERVER_SCRIPT, *paths], stdout=subprocess.PIPE) as process:
        line, seconds = process.stdout.readline(), time.perf_counter() - start
        peak_kilobytes = line, process.stdout.readline()
    if process.returncode:
        raise RuntimeError(f"loading {paths[1]} failed with exit code {process.returncode}")
    return seconds, *(int(size) * 1024 / 1e6 for size in peak_kilobytes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sparse", type=Path)
    parser.add_argument("dense_int8", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    directory = arguments.sparse.resolve().parent
    variants = {
        "sparse": (arguments.sparse, directory / "libastra_fx_ops.so"),
        "dense int8": (arguments.dense_int8,),
        "sparse, without the library": (arguments.sparse,),
    }
    rounds = [
        {name: measure_startup(directory / "tokenizer.json", *paths) for name, paths in variants.items()}
        for _ in range(arguments.runs)
    ]
    seconds, megabytes, batch_megabytes = (
        {name: statistics.median(results[name][index] for results in rounds) for name in variants} for index in range(3)
    )
    for name in variants:
        print(f"{name}: {seconds[name]:.2f} s, {megabytes[name]:.0f} MB; {batch_megabytes[name]:.0f} MB after 8 x 128")
    return int(seconds["sparse"] >= MAX_SECONDS or megabytes["sparse"] > megabytes["dense int8"])


if __name__ == "__main__":
    sys.exit(main())
