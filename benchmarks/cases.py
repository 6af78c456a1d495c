"""The cases that `features.py` times: each call through each interface, with its closest baseline or lower bound."""

from __future__ import annotations

import copy
import functools
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime
import safetensors.torch
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import astra_fx

VOCAB_SIZE, SEQUENCE_LENGTH, SEQUENCE_COUNT, STEPS = 256, 512, 8, 20


@dataclass
class Case:
    """``run`` and ``run_baseline`` are timed on the result of ``setup``.

    The baseline is timed again for each pattern only if ``baseline_varies``.
    """

    name: str
    run: Callable[[Any], object]
    baseline_name: str
    run_baseline: Callable[[Any], object]
    setup: Callable[[], Any] = lambda: None
    repeats: int = 3
    baseline_varies: bool = False


@functools.lru_cache(maxsize=1)
def create_dense_model(width: int) -> nn.Module:
    """Return a GPT-NeoX with six layers, a model family on which no default was tuned."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    config = transformers.GPTNeoXConfig(vocab_size=VOCAB_SIZE, num_hidden_layers=6, use_cache=False, **sizes)
    return transformers.GPTNeoXForCausalLM(config).eval()


def create_token_batches(count: int, length: int) -> list[torch.Tensor]:
    return list(torch.randint(VOCAB_SIZE, (count, 1, length), generator=torch.Generator().manual_seed(0)))


def create_frozen_model(model: nn.Module, pattern: str) -> nn.Module:
    """Return ``model`` with a frozen search for ``pattern``."""
    astra_fx.sparsify(model, pattern, method="asp", warmup=0, example_inputs=create_token_batches(1, 8)[0])
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model


def create_call_cases(width: int, pattern: str, directory: Path) -> Iterator[Case]:
    """Yield the Python calls that neither train nor calibrate."""
    dense, [x] = create_dense_model(width), create_token_batches(1, 64)
    copy_dense = functools.partial(copy.deepcopy, dense)
    sparse, target_model = astra_fx.finalize(create_frozen_model(copy_dense(), pattern)), copy_dense()
    packed_path, dense_path = directory / "packed.safetensors", directory / "plain.safetensors"

    @torch.no_grad()
    def copy_weights(_: object) -> None:
        for target, source in zip(target_model.parameters(), sparse.parameters(), strict=True):
            target.copy_(source)

    def save_baseline(_: object) -> None:
        safetensors.torch.save_model(sparse, dense_path)
        with dense_path.open("r+b") as file:
            os.fsync(file.fileno())

    def evict_page_cache() -> None:
        for path in (packed_path, dense_path):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def export_baseline(_: object) -> None:
        torch.onnx.export(sparse, (x,), directory / "baseline.onnx", verbose=False)

    def run_baseline_onnx(_: object) -> None:
        export_baseline(None)
        onnxruntime.InferenceSession(directory / "baseline.onnx").run(None, {"input_ids": x.numpy()})

    @torch.no_grad()
    def prepack_weights(model: nn.Module, forwards: int = 0) -> object:
        for _ in range(forwards):
            model(x)
        layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        return [torch.ops.mkldnn._reorder_linear_weight(layer.weight, SEQUENCE_LENGTH) for layer in layers]

    copy_baseline = ("a copy of the weights", copy_weights)
    load_functions = (
        lambda _: astra_fx.load(target_model, packed_path),
        "safetensors",
        lambda _: safetensors.torch.load_model(target_model, dense_path),
    )
    export = functools.partial(astra_fx.export_onnx, sparse, x, directory / "astra.onnx")
    yield Case("sparsify", lambda model: astra_fx.sparsify(model, pattern), *copy_baseline, copy_dense)
    yield Case(
        "the first batch, traced",
        lambda model: model(x),
        "torch.export",
        lambda _: torch.export.export(target_model, (x,)),
        lambda: astra_fx.sparsify(copy_dense(), pattern),
    )
    yield Case("finalize", astra_fx.finalize, *copy_baseline, lambda: create_frozen_model(copy_dense(), pattern))
    yield Case("verify", lambda _: astra_fx.verify(sparse), *copy_baseline)
    yield Case("report", lambda _: astra_fx.report(sparse), *copy_baseline)
    yield Case("save", lambda _: astra_fx.save(sparse, packed_path), "safetensors", save_baseline, baseline_varies=True)
    yield Case("load, from the page cache", *load_functions, baseline_varies=True)
    yield Case("load, from the disk", *load_functions, evict_page_cache, baseline_varies=True)
    yield Case(
        "export_onnx, check=False", lambda _: export(check=False), "torch.onnx.export", export_baseline, repeats=1
    )
    yield Case("export_onnx", lambda _: export(), "that, and one onnxruntime run", run_baseline_onnx, repeats=1)
    copy_sparse = functools.partial(copy.deepcopy, sparse)
    yield Case(
        "accelerate",
        functools.partial(astra_fx.accelerate, force=True),
        "oneDNN's packing",
        prepack_weights,
        copy_sparse,
    )
    yield Case(
        "accelerate, with an example",
        lambda model: astra_fx.accelerate(model, x),
        "that, and two forward passes",
        functools.partial(prepack_weights, forwards=2),
        copy_sparse,
    )


def create_loop_cases(width: int, pattern: str, directory: Path) -> Iterator[Case]:
    """Yield short training runs, in a plain loop and under Trainer, and pruning."""
    dense, batches, calibration = (
        create_dense_model(width),
        create_token_batches(STEPS, 128),
        create_token_batches(SEQUENCE_COUNT, SEQUENCE_LENGTH),
    )
    copy_dense = functools.partial(copy.deepcopy, dense)

    def train_model(model: nn.Module, teacher: nn.Module | None = None) -> None:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        for x in batches:
            if teacher is None:
                loss = model(x, labels=x).loss
            else:
                with torch.no_grad():
                    target = teacher(x).logits.softmax(-1)
                loss = F.kl_div(model(x).logits.log_softmax(-1), target, reduction="batchmean")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def run_trainer(model: nn.Module) -> None:
        options = {"per_device_train_batch_size": 1, "disable_tqdm": True, "use_cpu": True, "report_to": []}
        training_args = transformers.TrainingArguments(directory / "run", max_steps=STEPS, save_steps=STEPS, **options)
        trainer = transformers.Trainer(
            model, training_args, train_dataset=[{"input_ids": x[0], "labels": x[0]} for x in batches]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    create_single_run_case = functools.partial(Case, setup=copy_dense, repeats=1)
    yield create_single_run_case(
        f"{STEPS} steps",
        lambda model: train_model(astra_fx.sparsify(model, pattern, steps=STEPS)),
        "dense",
        train_model,
    )
    yield create_single_run_case(
        f"Trainer: {STEPS} steps and a checkpoint",
        lambda model: run_trainer(astra_fx.sparsify(model, pattern)),
        "dense",
        run_trainer,
    )
    prune = functools.partial(astra_fx.prune, data=calibration, pattern=pattern)
    yield create_single_run_case("prune", prune, "SparseGPT", functools.partial(prune, method="sparsegpt"))
    yield create_single_run_case(
        f"distill, {STEPS} steps",
        lambda model: astra_fx.distill(model, dense, batches, steps=STEPS),
        "a plain loop",
        lambda model: train_model(model, dense),
        setup=lambda: astra_fx.finalize(create_frozen_model(copy_dense(), pattern)),
    )


def create_serving_cases(width: int, pattern: str, directory: Path) -> Iterator[Case]:
    """Yield rotations, ``accept``, int8 and packed directories. ``pattern`` must be N:M."""
    dense, calibration = create_dense_model(width), create_token_batches(2, SEQUENCE_LENGTH)
    create_single_run_case = functools.partial(Case, setup=functools.partial(copy.deepcopy, dense), repeats=1)
    prune = functools.partial(astra_fx.prune, data=calibration, pattern=pattern)
    yield create_single_run_case("prune, rotate=64", functools.partial(prune, rotate=64), "plain prune", prune)
    prune_with_accept = functools.partial(prune, accept=lambda model: astra_fx.report(model).coverage < 0.5)
    yield create_single_run_case("prune, accept", prune_with_accept, "plain prune", prune)
    sparse, sparsegpt = (
        astra_fx.finalize(create_frozen_model(copy.deepcopy(dense), pattern)),
        functools.partial(prune, method="sparsegpt"),
    )
    yield create_single_run_case(
        "quantize", lambda _: astra_fx.quantize(sparse, calibration), "SparseGPT, whose work is GPTQ's", sparsegpt
    )
    dense.save_pretrained(directory / "dense")
    dense.config.save_pretrained(directory / "packed")
    astra_fx.save(sparse, directory / "packed" / "model.astra.safetensors")
    x = calibration[0][:, :8]
    yield Case(
        "from_pretrained, and one call",
        lambda _: astra_fx.from_pretrained(directory / "packed")(x),
        "transformers, on the dense directory",
        lambda _: type(dense).from_pretrained(directory / "dense")(x),
    )


def create_command_cases(width: int, pattern: str, directory: Path) -> Iterator[Case]:
    """Yield each command, run in a new process, with the shortest equivalent script as its baseline."""
    source, output_directory, text = directory / "dense", directory / "sparse", directory / "text.txt"
    words = [f"w{index}" for index in range(VOCAB_SIZE)]
    vocabulary = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(words, range(VOCAB_SIZE), strict=True)), "w0")
    )
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary).save_pretrained(source)
    create_dense_model(width).save_pretrained(source)
    text.write_text(" ".join(random.Random(0).choices(words, k=(SEQUENCE_COUNT + 2) * SEQUENCE_LENGTH)))

    def make_command_runner(*args: object) -> Callable[[object], object]:
        command_line = [Path(sys.executable).with_name("astra-fx"), *map(str, args)]
        return lambda _: subprocess.run(command_line, check=True, capture_output=True)

    def make_script_runner(model: Path, body: str) -> Callable[[object], object]:
        preamble = (
            "import sys, torch, transformers, safetensors.torch\ntorch.set_grad_enabled(False)\n"
            "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
            f"x = torch.randint({VOCAB_SIZE}, ({SEQUENCE_COUNT + 2}, 1, {SEQUENCE_LENGTH}))\n"
        )
        command_line = [sys.executable, "-c", preamble + body, model, directory / "baseline"]
        return lambda _: subprocess.run(command_line, check=True, capture_output=True)

    create_single_run_case = functools.partial(Case, repeats=1)
    sparsegpt = (
        f"import astra_fx; astra_fx.prune(model, x[:{SEQUENCE_COUNT}].unbind(), method='sparsegpt'); "
        "model.save_pretrained(sys.argv[2] + '.d')"
    )
    prune = make_command_runner("prune", source, "--out", output_directory, "--data", text, "--pattern", pattern)
    yield create_single_run_case(
        "astra-fx prune", prune, "a script with SparseGPT", make_script_runner(source, sparsegpt)
    )
    packed = make_command_runner(
        "prune", source, "--out", directory / "int8", "--data", text, "--pattern", pattern, "--int8"
    )
    yield create_single_run_case(
        "astra-fx prune --int8", packed, "a script with SparseGPT", make_script_runner(source, sparsegpt)
    )
    yield create_single_run_case(
        "astra-fx inspect",
        make_command_runner("inspect", output_directory),
        "a script that loads it",
        make_script_runner(output_directory, ""),
    )
    yield create_single_run_case(
        "astra-fx eval",
        make_command_runner("eval", output_directory, "--data", text),
        "a script with the same loss",
        make_script_runner(output_directory, "[model(batch, labels=batch) for batch in x]"),
    )
    yield create_single_run_case(
        "astra-fx export, packed",
        make_command_runner("export", output_directory, "--out", directory / "packed.safetensors"),
        "a script with safetensors",
        make_script_runner(output_directory, "safetensors.torch.save_model(model, sys.argv[2] + '.safetensors')"),
    )
    onnx = (
        "import onnxruntime; path, x = sys.argv[2] + '.onnx', x[:2, 0, :8].clone()\n"
        "torch.onnx.export(model, (x,), path, dynamic_shapes=[dict.fromkeys((0, 1), torch.export.Dim.AUTO)])\n"
        "onnxruntime.InferenceSession(path).run(None, {'input_ids': x.numpy()})"
    )
    yield create_single_run_case(
        "astra-fx export, ONNX",
        make_command_runner("export", output_directory, "--out", directory / "astra.onnx"),
        "a script that exports and runs it",
        make_script_runner(output_directory, onnx),
    )
    timing_script = (
        "for _ in range(12): model(x[0, :, :64]); "
        "model.generate(x[0, :, :1], min_new_tokens=16, max_new_tokens=16, do_sample=False)"
    )
    yield create_single_run_case(
        "astra-fx bench",
        make_command_runner("bench", output_directory, "--no-compile"),
        "a script with as many dense runs",
        make_script_runner(output_directory, timing_script),
    )
