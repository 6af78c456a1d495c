"""`sparsify` under Trainer: all-MiniLM-L6-v2 fine-tuned on SST-2, compared with dense fine-tuning.

python benchmarks/finetune.py TRAIN.txt [TEST.txt]

With no test file, a fifth of the training file is held out, for choosing settings.
"""

from __future__ import annotations

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import sst2
import torch
import transformers
from torch import nn

import astra_fx
from astra_fx.integrations import hub

MODEL_NAME, CALIBRATION_SIZE = "sentence-transformers/all-MiniLM-L6-v2", 512


def apply_sparsegpt(model: nn.Module, data: list[Any]) -> None:
    astra_fx.prune(model, data, method="sparsegpt")
    astra_fx.sparsify(model, method="fixed")


RECIPES = {
    "dense": lambda model, data: None,
    "line": lambda model, data: astra_fx.sparsify(model),
    "data": lambda model, data: astra_fx.sparsify(model, data=data),
    "sparsegpt": apply_sparsegpt,
}


def run_recipe(
    recipe: str, seed: int, train: list[Any], test: list[Any], args: argparse.Namespace
) -> tuple[float, float]:
    """Fine-tune with ``recipe`` and ``seed``, and return the test accuracy and the CPU seconds."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    transformers.set_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, num_labels=2)
    examples = [{**tokenizer(text), "labels": label} for label, text in train]
    start = time.process_time()
    RECIPES[recipe](model, sst2.create_batches(tokenizer, random.Random(seed).sample(train, CALIBRATION_SIZE)))
    with tempfile.TemporaryDirectory() as directory:
        settings = transformers.TrainingArguments(
            directory,
            max_steps=args.steps,
            per_device_train_batch_size=16,
            learning_rate=args.rate,
            warmup_steps=args.steps // 20,
            bf16=args.bf16,
            use_cpu=True,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, settings, train_dataset=examples, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    seconds = time.process_time() - start
    assert recipe == "dense" or astra_fx.verify(model)
    return sst2.compute_accuracy(lambda batch: model.eval()(**batch).logits, tokenizer, test), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path, nargs="?")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    hub.silence_logging()
    torch.set_num_threads(1)
    train = sst2.read_examples(args.train)
    if args.test:
        test = sst2.read_examples(args.test)
    else:
        train, test = [example for index, example in enumerate(train) if index % 5], train[::5]
    for recipe in args.recipes:
        accuracies, seconds = zip(*(run_recipe(recipe, seed, train, test, args) for seed in args.seeds), strict=True)
        per_seed = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)
        print(
            f"{recipe}: {statistics.mean(accuracies):.2f}% ({per_seed}), {statistics.median(seconds):.0f} CPU s",
            flush=True,
        )


if __name__ == "__main__":
    main()
