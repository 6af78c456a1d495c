"""``pattern="auto"`` on real models, and its baseline: the same widths with no N:M, in dense int8.

python benchmarks/auto_pattern.py DATA MODEL ... [--baseline]
python benchmarks/serving/run.py time MODEL ... --pattern auto|narrow-dense --data DATA --photos DATA/photos

The first line writes packed directories to --cache and prints their test metrics, and the second times them. DATA is
as for tasks.py, with wikigold.conll.txt for the entity tagger. The baseline needs the search's directory.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import records
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from serving.workloads import MODELS, load_dense_model
from torch import nn

import astra_fx
from astra_fx import cli
from astra_fx.compression import search
from astra_fx.compression.candidates import CandidateTable
from astra_fx.compression.frontier import Allocation
from astra_fx.integrations.commands.common import read_examples
from astra_fx.integrations.data.sources import DataSource
from astra_fx.integrations.evaluator import Evaluator
from astra_fx.integrations.hub import resolve_model_directory
from astra_fx.integrations.report_format import REPORT_FILE
from astra_fx.integrations.tasks.base import TaskOptions
from astra_fx.integrations.tasks.registry import create_task

TEXT_CASES = {
    "distilbert": (records.load_sentiment, ""),
    "minilm": (records.load_sentences, "--distill-steps 0"),
    "reranker": (records.load_passages, "--distill-steps 0"),
}
"""The data and the other options of ``astra-fx prune``."""
MAX_DROP = 1
MAX_VIT_DIVERGENCE = 0.04
"""The accuracy on 40 validation photos is too coarse for a limit of two points, so this limits the KL divergence."""


def prune_text_model(name: str, data_directory: Path, output_directory: Path, *, is_baseline: bool) -> None:
    load_examples, other_options = TEXT_CASES[name]
    paths = [output_directory.with_name(f"{name}-{split}.jsonl") for split in ("train", "test")]
    train, test = map(records.write_examples, paths, load_examples(data_directory, output_directory))
    options = f"--int8 --pattern auto --max-drop {100 if is_baseline else MAX_DROP} {other_options}".split()
    arguments = "prune", MODELS[name][0], "--data", train, "--eval-data", test, "--out", output_directory, *options
    cli.main(list(map(str, arguments)))


def prune_tagger(data_directory: Path, output_directory: Path, *, is_baseline: bool) -> None:
    """Calibrate on unlabeled text, validate on the first half of WikiGold, and test on the second."""
    model, entities = load_dense_model("ner"), records.load_entities(data_directory)
    validation_path, test_path = (
        records.write_examples(output_directory.with_name(f"ner-{split}.jsonl"), examples)
        for split, examples in (
            ("validation", entities[: len(entities) // 2]),
            ("test", entities[len(entities) // 2 :]),
        )
    )
    source = DataSource(str(validation_path), "validation")
    task = create_task(model, resolve_model_directory(MODELS["ner"][0]), TaskOptions(), source)
    texts = [example["text"] for example in records.load_sentences(data_directory, output_directory)[0][::11]]
    calibration = [
        dict(task.tokenizer(texts[start : start + 8], padding=True, return_tensors="pt"))
        for start in range(0, len(texts), 8)
    ]
    examples = [] if is_baseline else read_examples(task, source, len(entities))
    evaluator = None if is_baseline else Evaluator.from_dense_model(task, examples, model, [])

    def is_acceptable(trial: nn.Module) -> bool:
        if evaluator is None:
            return True
        delta, *_ = evaluator.compute_metric_deltas(trial)
        print(delta, flush=True)
        return delta.drop + delta.standard_error <= MAX_DROP

    search_and_evaluate("ner", model, calibration, is_acceptable, task.tokenizer, test_path, output_directory)


def search_and_evaluate(
    name: str,
    model: Any,
    calibration: list[Any],
    accept: Callable[[nn.Module], bool],
    processor: Any,
    test_path: Path,
    output_directory: Path,
) -> None:
    """Search through the Python API, write the int8 model, and print its test metrics."""
    print(astra_fx.prune(model, calibration, "auto", accept=accept, kernel_dtype=torch.int8, distill_steps=0))
    astra_fx.quantize(model, calibration[::2])
    for artifact in (processor, model):
        artifact.save_pretrained(output_directory)
    cli.main(["eval", str(output_directory), "--data", str(test_path), "--dense", MODELS[name][0]])


def prune_vit(data_directory: Path, output_directory: Path, *, is_baseline: bool) -> None:
    processor = transformers.AutoImageProcessor.from_pretrained(MODELS["vit"][0])

    def load_batches(examples: records.Examples) -> list[torch.Tensor]:
        images = [Image.open(example["image"]).convert("RGB") for example in examples]
        return list(processor(images, return_tensors="pt").pixel_values.split(4))

    @torch.no_grad()
    def compute_log_probabilities(network: nn.Module, batches: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([network(batch).logits for batch in batches]).log_softmax(-1)

    def is_acceptable(trial: nn.Module) -> bool:
        actual = compute_log_probabilities(trial, validation)
        divergence = float(F.kl_div(actual, expected, log_target=True, reduction="batchmean"))
        print(f"KL divergence {divergence:.3f}", flush=True)
        return is_baseline or divergence <= MAX_VIT_DIVERGENCE

    model, (train, test) = load_dense_model("vit"), records.load_photos(data_directory, output_directory)
    validation, calibration = load_batches(train[::5]), load_batches([x for x in train if x not in train[::5]])
    expected = compute_log_probabilities(model, validation)
    test_path = records.write_examples(output_directory.with_name("vit-test.jsonl"), test)
    search_and_evaluate("vit", model, calibration, is_acceptable, processor, test_path, output_directory)


API_CASES = {"ner": prune_tagger, "vit": prune_vit}


@contextlib.contextmanager
def restrict_search_to_widths(directory: Path) -> Iterator[None]:
    """Give the search one candidate: the widths of ``directory``, with distillation if that model had it."""
    shapes = {name: weight.shape for name, weight in astra_fx.from_pretrained(directory).named_parameters()}
    report_path = directory / REPORT_FILE
    trials = json.loads(report_path.read_bytes())["trials"] if report_path.exists() else []

    def list_candidates(table: CandidateTable, *_: object, **__: object) -> list[list[Allocation]]:
        widths = {
            sublayer.output_name: width
            for sublayer in table.sublayers
            if (width := shapes[sublayer.output_name][1]) < sublayer.width
        }
        return [[Allocation(1.0, 0.0), Allocation(0.5, 1.0, widths=widths)]]

    def distill_only_candidate(self: search._Search) -> None:
        model = self._create_tuned_model(self.frontier[1])
        self._distill_or_load(model, self.config.distill_steps)
        self._run_trial(1, model, "distilled")

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(CandidateTable, "measure_candidates", list_candidates))
        if any(trial["accepted"] and trial["stage"] == "distilled" for trial in trials):
            patches.enter_context(mock.patch.object(search._Search, "_bisect_one_shot_models", distill_only_candidate))
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+", choices=[*TEXT_CASES, *API_CASES])
    parser.add_argument("--baseline", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path("out/serving"))
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        start_time, is_baseline = time.perf_counter(), arguments.baseline
        directory = arguments.cache / f"{name}-{'narrow-dense' if is_baseline else 'auto'}"
        with restrict_search_to_widths(arguments.cache / f"{name}-auto") if is_baseline else contextlib.nullcontext():
            if name in API_CASES:
                API_CASES[name](arguments.data, directory, is_baseline=is_baseline)
            else:
                prune_text_model(name, arguments.data, directory, is_baseline=is_baseline)
        minutes = (time.perf_counter() - start_time) / 60
        print(f"{directory.name}: {minutes:.1f} minutes on {torch.get_num_threads()} threads", flush=True)


if __name__ == "__main__":
    main()
