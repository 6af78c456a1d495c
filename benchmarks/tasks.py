"""``astra-fx prune`` on real models of each task, and then each output directory in `from_pretrained` (Linux).

python benchmarks/tasks.py DATA CASE ...

DATA contains sst2-train.txt, sst2-test.txt, wikipedia.txt and photos/. The speech case needs espeak-ng.
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import records
from serving.workloads import MODELS

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {
    "sst2": (MODELS["distilbert"][0], records.load_sentiment, "--int8 --max-drop 1"),
    "sst2-4of16": (MODELS["distilbert"][0], records.load_sentiment, "--int8 --pattern 4:16 --rotate 64"),
    "minilm": (MINILM, records.load_sentences, "--int8 --rotate 64 --distill-steps 300 --samples 3315"),
    "reranker": (MODELS["reranker"][0], records.load_passages, "--int8 --samples 1973"),
    "ner": (MODELS["ner"][0], records.load_sentences, "--int8"),
    "t5": ("google-t5/t5-small", records.load_translations, "--int8"),
    "whisper": ("openai/whisper-tiny", records.synthesize_speech, "--int8"),
    "dinov2": ("facebook/dinov2-small", records.load_photos, "--int8"),
    "resnet": (MODELS["resnet"][0], records.load_photos, ""),
    "vit": (MODELS["vit"][0], records.load_photos, "--int8 --rotate 64 --distill-steps 200"),
    "vit-budget": (MODELS["vit"][0], records.load_photos, "--distill-steps 0 --max-drop 1"),
}
PEAK_MEMORY_SCRIPT = """
import sys, protocol, torch, astra_fx
from astra_fx.integrations import output_directory
from astra_fx.integrations import hub, loading
loading.resolve_model_class(hub.resolve_model_directory(sys.argv[1])), astra_fx.from_pretrained
layer, x = torch.nn.Linear(512, 512), torch.randn(8, 512)
astra_fx.prune(layer, [x], method="magnitude"), astra_fx.quantize(layer, [x]), astra_fx.accelerate(layer)(x)
protocol.reset_peak_memory()
before, model = protocol.read_memory_megabytes("VmRSS"), astra_fx.from_pretrained(sys.argv[1])
added = (protocol.read_memory_megabytes("VmHWM") - before) * 1.048576
print(f"from_pretrained peaks at {added:.0f} MB beyond the imports")
"""


def get_child_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def run_case(name: str, data_directory: Path, output_directory: Path) -> None:
    model, create_examples, options = CASES[name]
    dataset_directory = output_directory / create_examples.__name__
    dataset_directory.mkdir(parents=True, exist_ok=True)
    train, test = map(
        records.write_examples,
        (dataset_directory / "train.jsonl", dataset_directory / "test.jsonl"),
        create_examples(data_directory, dataset_directory),
    )
    command = [
        "prune",
        model,
        "--data",
        train,
        "--eval-data",
        test,
        "--out",
        output_directory / name,
        *options.split(),
        "--json",
    ]
    start, start_cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
    process = subprocess.run([Path(sys.executable).with_name("astra-fx"), *command], stdout=subprocess.PIPE)
    duration = f"{time.perf_counter() - start:.0f} s, {get_child_cpu_seconds() - start_cpu_seconds:.0f} CPU s"
    print(f"{name} {options}: exit {process.returncode}, {duration}")
    result = json.loads(process.stdout or "{}")
    print(*result.get("notes", ()), *result.get("quality", ()), sep="\n", flush=True)
    if (output_directory / name).is_dir():
        size = sum(file.stat().st_size for file in (output_directory / name).rglob("*") if file.is_file())
        print(f"coverage {result['coverage']:.0%}, and a directory of {size / 1e6:.1f} MB", flush=True)
        subprocess.run(
            [sys.executable, "-c", PEAK_MEMORY_SCRIPT, (output_directory / name).resolve()],
            cwd=Path(__file__).parent,
            check=False,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--out", type=Path, default=Path("out/tasks"))
    args = parser.parse_args()
    for case in args.cases:
        run_case(case, args.data, args.out)
