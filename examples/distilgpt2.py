"""Fine-tune distilgpt2 to exact 2:4, compared with dense, magnitude pruning and SparseGPT with the same fine-tuning.

python examples/distilgpt2.py TRAIN.txt TEST.txt

The sparse model is saved, reloaded by plain transformers, and exported to ONNX.
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import astra_fx

MODEL_NAME, SEQUENCE_LENGTH, BATCH_SIZE = "distilbert/distilgpt2", 128, 4
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", type=Path)
parser.add_argument("test", type=Path)
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--bf16", action="store_true", help="train under autocast: faster where bfloat16 is native")
parser.add_argument("--out", type=Path, default=Path("out/distilgpt2"))
parser.add_argument("--only", nargs="+", help="run the recipes whose titles have one of these prefixes")
args = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)


def load_token_sequences(path: Path) -> torch.Tensor:
    tokens = tokenizer(path.read_text("utf-8-sig"), return_tensors="pt", verbose=False).input_ids[0]
    return tokens.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)


train, test = load_token_sequences(args.train), load_token_sequences(args.test)
test = test[:: max(1, len(test) // 64)][:64]
indices = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
batches = train[indices[torch.arange(args.steps * BATCH_SIZE) % len(train)]].split(BATCH_SIZE)


@torch.no_grad()
def compute_perplexity(model: torch.nn.Module) -> float:
    return float(torch.stack([model.eval()(x, labels=x).loss for x in test.split(BATCH_SIZE)]).mean().exp())


def fine_tune_model(model: torch.nn.Module) -> None:
    model.train().transformer.wte.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1 - step / len(batches)))
    for x in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
            loss = model(x, labels=x).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()


def apply_sparsegpt(model: torch.nn.Module) -> None:
    astra_fx.prune(model, batches[:32], method="sparsegpt")
    astra_fx.sparsify(model, method="fixed")


RECIPES = {
    "dense": None,
    "magnitude": lambda model: astra_fx.sparsify(model, method="asp", warmup=0),
    "SparseGPT": apply_sparsegpt,
    "ASTRA with data=": lambda model: astra_fx.sparsify(model, steps=len(batches), data=batches[:32]),
    "the one line": lambda model: astra_fx.sparsify(model, steps=len(batches)),
}
for title, recipe in RECIPES.items():
    if args.only and not title.startswith(tuple(args.only)):
        continue
    torch.manual_seed(0)
    model, start = AutoModelForCausalLM.from_pretrained(MODEL_NAME), time.process_time()
    if recipe is not None:
        recipe(model)
    fine_tune_model(model)
    if recipe is not None:
        astra_fx.finalize(model)
    seconds = time.process_time() - start
    print(f"{title}: perplexity {compute_perplexity(model):.2f}, {seconds:.0f} CPU s", flush=True)

model.save_pretrained(args.out)
tokenizer.save_pretrained(args.out)
reloaded = AutoModelForCausalLM.from_pretrained(args.out)
print(f"reloaded: perplexity {compute_perplexity(reloaded):.2f}; {astra_fx.verify(args.out)}")
path = astra_fx.export_onnx(reloaded, {"input_ids": test[:1]}, args.out / "model.onnx")
print(f"{path}: {astra_fx.verify(path)}")
