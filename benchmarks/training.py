"""Sparse training against the known recipes: equal steps, each baseline tuned, ASTRA on its defaults.

python benchmarks/training.py text TRAIN.txt TEST.txt
python benchmarks/training.py images DIRECTORY

Baselines are tuned on validation data with a separate seed. The gap is the final test loss minus the
dense model's, over three other seeds. Finished runs are kept in --cache, so the script can be stopped.
From a pretrained model, "astra" has calibration data, and "line" is a bare `sparsify` call without any.
Each run has one thread and is timed in CPU seconds, which are its wall time on an idle core.
"""

from __future__ import annotations

import argparse
import copy
import functools
import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import loop
import torch
import workloads

import astra_fx

TUNING_SEED, SEEDS = 100, (0, 1, 2)
FINE_TUNE_STEPS, CALIBRATION_BATCHES = 200, 32
FROM_SCRATCH = {
    "asp": [{"warmup": fraction} for fraction in (0.2, 0.4, 0.55)],
    "gmp": [{"warmup": start, "freeze": end} for start, end in ((0.05, 0.4), (0.1, 0.7), (0.3, 0.6))],
    "srste": [{"warmup": 0.0, "freeze": 0.9, "decay": decay} for decay in (2e-4, 1e-3, 5e-3, 2e-2)],
    "iht": [{"warmup": fraction} for fraction in (0.2, 0.4)],
}
PRETRAINED = {
    "asp": [{"warmup": 0.0}],
    "gmp": [{"warmup": 0.0, "freeze": end} for end in (0.2, 0.5)],
    "srste": [{"warmup": 0.0, "freeze": 0.9, "decay": decay} for decay in (2e-4, 2e-3)],
    "iht": [{"warmup": 0.0}],
    "sparsegpt": [{}],
}
RATES = {"fine-tune": (0.1, 0.3, 1.0, 2.0), "distill": (0.01, 0.03, 0.1, 0.2)}
CASES = {
    "scratch 2:4": ("scratch", "2:4"),
    "scratch 90%": ("scratch", "90%"),
    "fine-tune": ("fine-tune", "2:4"),
    "distill": ("distill", "2:4"),
}


class TrainingBenchmark:
    def __init__(self, workload: workloads.Workload, steps: int, cache_directory: Path) -> None:
        self.workload, self.steps, self.cache_directory = workload, steps, cache_directory
        cache_directory.mkdir(parents=True, exist_ok=True)

    @functools.cached_property
    def pretrained(self) -> torch.nn.Module:
        torch.manual_seed(TUNING_SEED)
        model, path = self.workload.create_model(), self.cache_directory / "pretrained.pt"
        if not path.exists():
            torch.save(
                loop.train_model(
                    model, self.workload, 4 * self.steps, TUNING_SEED, self.workload.learning_rate
                ).state_dict(),
                path,
            )
        model.load_state_dict(torch.load(path, weights_only=True))
        return model

    def run_trial(self, mode: str, pattern: str, method: str, seed: int, **options: Any) -> dict[str, float]:
        """Return the CPU seconds and the loss of one run: on validation data for `TUNING_SEED`, else on test data."""
        path = self.cache_directory / (
            "_".join(map(str, (method, mode, pattern.replace(":", "of"), seed, *options.values()))) + ".json"
        )
        if not path.exists():
            torch.manual_seed(seed)
            model = self.workload.create_model() if mode == "scratch" else copy.deepcopy(self.pretrained)
            start = time.process_time()
            self._train_model(model, mode, pattern, method, seed, **options)
            result = {"seconds": time.process_time() - start}
            assert method == "dense" or astra_fx.verify(astra_fx.finalize(model))
            split = "validation" if seed == TUNING_SEED else "test"
            path.write_text(json.dumps({**result, "loss": loop.evaluate_model(model, getattr(self.workload, split))}))
        return json.loads(path.read_text())

    def _train_model(
        self,
        model: torch.nn.Module,
        mode: str,
        pattern: str,
        method: str,
        seed: int,
        rate: float | None = None,
        **options: Any,
    ) -> None:
        workload, steps = self.workload, self.steps if mode == "scratch" else FINE_TUNE_STEPS
        data = (
            [] if mode == "scratch" else [x for x, _ in itertools.islice(loop.iterate_batches(workload, seed), steps)]
        )
        if method == "astra" and mode == "distill":
            astra_fx.prune(model, data[:CALIBRATION_BATCHES], pattern)
        elif method == "sparsegpt":
            astra_fx.prune(model, data[:CALIBRATION_BATCHES], pattern, method=method)
            astra_fx.sparsify(model, method="fixed")
        elif method == "line":
            astra_fx.sparsify(model, pattern, steps=steps)
        elif method != "dense":
            calibration = data[:CALIBRATION_BATCHES] if method == "astra" and data else None
            astra_fx.sparsify(model, pattern, steps=steps, method=method, data=calibration, **options)
        if mode == "distill":
            astra_fx.distill(model, self.pretrained, data, steps=steps, lr=rate, loss="kl")
        elif method != "dense" or mode == "scratch":
            loop.train_model(model, workload, steps, seed, workload.learning_rate * (rate or 1))

    def compare_methods(self, mode: str, pattern: str, with_astra: bool) -> None:
        best_options, best_losses = {}, {}
        for method, candidates in (FROM_SCRATCH if mode == "scratch" else PRETRAINED).items():
            candidates = (
                [{"rate": rate, **options} for rate in RATES[mode] for options in candidates]
                if mode in RATES
                else candidates
            )
            losses = [self.run_trial(mode, pattern, method, TUNING_SEED, **options)["loss"] for options in candidates]
            best_losses[method], best_options[method] = min(losses), candidates[losses.index(min(losses))]
        if with_astra:
            # The user chooses the learning rate, so ASTRA uses that of the best baseline.
            best_options["astra"] = (
                {"rate": best_options[min(best_losses, key=best_losses.__getitem__)]["rate"]}
                if mode == "fine-tune"
                else {}
            )
            if mode == "fine-tune":
                best_options["line"] = best_options["astra"]
        dense = [self.run_trial("scratch" if mode == "scratch" else "fine-tune", "", "dense", seed) for seed in SEEDS]
        print(
            f"\n{mode}, {pattern}: dense loss {statistics.mean(trial['loss'] for trial in dense):.4f}, "
            f"{statistics.median(trial['seconds'] for trial in dense):.1f} s"
        )
        means = {}
        for method, options in best_options.items():
            trials = [self.run_trial(mode, pattern, method, seed, **options) for seed in SEEDS]
            gaps = [trial["loss"] - reference["loss"] for trial, reference in zip(trials, dense, strict=True)]
            means[method] = statistics.mean(gaps)
            seconds = statistics.median(trial["seconds"] for trial in trials)
            print(
                f"  {method:6} gap {means[method]:.4f} ± {statistics.stdev(gaps):.4f}  {seconds:5.1f} s  {options}",
                flush=True,
            )
        if with_astra:
            best_baseline_gap = min(means[method] for method in best_losses)
            print(f"  ASTRA's gap is {means['astra'] / best_baseline_gap:.2f}x the best baseline's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=["text", "images"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--baselines-only", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path("out/training"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    load_workload = workloads.load_text_workload if args.workload == "text" else workloads.load_image_workload
    workload = load_workload(*args.paths)
    benchmark = TrainingBenchmark(workload, args.steps, args.cache / f"{args.paths[0].stem}-{args.steps}")
    for case in args.cases:
        benchmark.compare_methods(*CASES[case], not args.baselines_only)


if __name__ == "__main__":
    main()
