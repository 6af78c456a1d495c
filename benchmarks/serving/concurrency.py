"""Serves 10,000 requests from 40 threads, and compares each output with the serial one.

python benchmarks/serving/concurrency.py PACKED_ENCODER_DIRECTORY [--compile]
"""

from __future__ import annotations

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import astra_fx

REQUEST_COUNT, THREAD_COUNT = 10_000, 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    model, generator = astra_fx.from_pretrained(arguments.directory, compile=arguments.compile), torch.manual_seed(0)
    requests = [torch.randint(1000, 9000, (1 + index % 2, 2 + index % 23), generator=generator) for index in range(100)]
    expected = [model(input_ids)[0] for input_ids in requests]

    def has_serial_output(index: int) -> bool:
        return model(requests[index % len(requests)])[0].equal(expected[index % len(requests)])

    start = time.perf_counter()
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        match_count = sum(executor.map(has_serial_output, range(REQUEST_COUNT)))
    print(f"{match_count} of {REQUEST_COUNT} outputs equal the serial ones, in {time.perf_counter() - start:.0f} s")
    raise SystemExit(match_count != REQUEST_COUNT)


if __name__ == "__main__":
    main()
