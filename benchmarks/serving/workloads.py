"""The models of the serving benchmarks, each with its calibration data, timed inputs and quality metric."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

Batch = dict[str, Tensor]
Predictor = Callable[[Batch], Any]
"""Returns the model's first output."""
MODELS = {
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
    "ner": ("dslim/bert-base-NER", "AutoModelForTokenClassification"),
    "roberta": ("FacebookAI/roberta-base", "AutoModel"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "dinov2": ("facebook/dinov2-small", "AutoModel"),
    "resnet": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "smollm": ("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM"),
}
IMAGE_MODELS = ("vit", "dinov2", "resnet")


@dataclass
class Workload:
    name: str
    calibration: list[Batch]
    timed_inputs: dict[str, Batch]
    metric_name: str
    compute_metric: Callable[[Predictor], float]


def load_dense_model(name: str, **options: Any) -> nn.Module:
    model_id, class_name = MODELS[name]
    return getattr(transformers, class_name).from_pretrained(model_id, dtype=torch.float32, **options).eval()


def create_predictor(model: Callable[..., Any]) -> Predictor:
    return torch.no_grad()(lambda batch: model(**batch)[0])


def create_accuracy_metric(batches: Callable[[], list[tuple[Batch, Tensor]]]) -> Callable[[Predictor], float]:
    def compute_accuracy(predict: Predictor) -> float:
        matches = [torch.as_tensor(predict(batch)).argmax(-1) == labels for batch, labels in batches()]
        return 100 * float(torch.cat(matches).float().mean())

    return compute_accuracy


def create_cosine_metric(name: str, batches: Callable[[], list[Batch]]) -> Callable[[Predictor], float]:
    """The cosine to the dense model's embedding: the mean over tokens for text, and the class token for images."""

    def compute_embeddings(predict: Predictor) -> Tensor:
        embeddings = []
        for batch in batches():
            states, mask = torch.as_tensor(predict(batch)), batch.get("attention_mask")
            embeddings.append(states[:, 0].clone() if mask is None else (states * mask[..., None]).sum(1))
        return torch.cat(embeddings)

    get_expected = functools.cache(lambda: compute_embeddings(create_predictor(load_dense_model(name))))
    return lambda predict: float(F.cosine_similarity(compute_embeddings(predict), get_expected()).mean())


def create_encoder_workload(name: str, data_directory: Path) -> Workload:
    """512 SST-2 training sentences calibrate. The classifier is scored on the test set, an embedder on 256 of it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name][0])
    train, test = (
        [line.split(" ", 1) for line in (data_directory / f"sst2-{split}.txt").read_text("utf-8").splitlines()]
        for split in ("train", "test")
    )

    def create_batches(examples: list[list[str]]) -> list[tuple[Batch, Tensor]]:
        examples, batches = sorted(examples, key=lambda example: len(example[1])), []
        for start in range(0, len(examples), 32):
            labels, texts = zip(*examples[start : start + 32], strict=True)
            encoding = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
            batches.append((dict(encoding), torch.tensor([int(label) for label in labels])))
        return batches

    tokens = tokenizer(" ".join(text for _, text in train[:100]), return_tensors="pt", verbose=False).input_ids[0]
    timed_ids = [tokens[: rows * length].view(rows, length) for rows, length in ((8, 128), (1, 32))]
    timed_inputs = {
        "{} x {}".format(*ids.shape): {"input_ids": ids, "attention_mask": ids * 0 + 1} for ids in timed_ids
    }
    calibration = [batch for batch, _ in create_batches(train[:: len(train) // 512][:512])]
    if name == "distilbert":
        return Workload(
            name, calibration, timed_inputs, "accuracy", create_accuracy_metric(lambda: create_batches(test))
        )
    metric = create_cosine_metric(name, lambda: [batch for batch, _ in create_batches(test[:256])])
    return Workload(name, calibration, timed_inputs, "cosine", metric)


def create_image_workload(name: str, photo_directory: Path) -> Workload:
    """The directory has one photo per ImageNet class. Of the even classes, 50 calibrate and 150 others test."""
    from PIL import Image

    files = sorted(file for file in photo_directory.iterdir() if file.suffix.lower() == ".jpeg")
    processor = transformers.AutoImageProcessor.from_pretrained(MODELS[name][0])

    @functools.cache
    def load_photo(label: int) -> Batch:
        return dict(processor(Image.open(files[label]).convert("RGB"), return_tensors="pt"))

    calibration = [load_photo(label) for label in range(0, len(files), 20)]
    labels = [label for label in range(len(files)) if label % 20 in (8, 12, 16)]
    timed_inputs = {"1 image": load_photo(0)}
    if name == "dinov2":
        metric = create_cosine_metric(name, lambda: [load_photo(label) for label in labels[::3]])
        return Workload(name, calibration, timed_inputs, "cosine", metric)
    metric = create_accuracy_metric(lambda: [(load_photo(label), torch.tensor([label])) for label in labels])
    return Workload(name, calibration, timed_inputs, "accuracy", metric)


def create_causal_workload(name: str, data_directory: Path) -> Workload:
    """8 sequences of 512 tokens of web text calibrate, and 16 of WikiText-2's test set give the perplexity."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name][0])

    def read_sequences(file_name: str, count: int) -> list[Tensor]:
        tokens = tokenizer(
            (data_directory / file_name).read_text("utf-8"), return_tensors="pt", verbose=False
        ).input_ids
        sequences = tokens[0, : tokens.numel() // 512 * 512].view(-1, 1, 512)
        return [sequences[index * len(sequences) // count] for index in range(count)]

    def compute_perplexity(predict: Predictor) -> float:
        sequences = read_sequences("wikitext2-test.txt", 16)
        losses = [float(F.cross_entropy(predict({"input_ids": ids})[0, :-1], ids[0, 1:])) for ids in sequences]
        return float(torch.tensor(statistics.mean(losses)).exp())

    calibration = [{"input_ids": ids} for ids in read_sequences("web.txt", 8)]
    return Workload(name, calibration, {}, "perplexity", compute_perplexity)


def create_workload(name: str, data_directory: Path, photo_directory: Path) -> Workload:
    if name in IMAGE_MODELS:
        return create_image_workload(name, photo_directory)
    return (create_causal_workload if name == "smollm" else create_encoder_workload)(name, data_directory)
