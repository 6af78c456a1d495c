"""The datasets of the tasks benchmark, as user files: one for calibration and one for evaluation."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sst2

Examples = list[dict[str, Any]]


def write_examples(path: Path, examples: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(example) + "\n" for example in examples), "utf-8")
    return path


def _split_examples(examples: Examples) -> tuple[Examples, Examples]:
    """Return the first four fifths of ``examples`` for calibration, and the last fifth for evaluation."""
    return examples[: len(examples) * 4 // 5], examples[len(examples) * 4 // 5 :]


def _read_sentences(data_directory: Path) -> list[str]:
    candidates = re.split(r"(?<=[a-z]\.) (?=[A-Z])|\n", (data_directory / "wikipedia.txt").read_text("utf-8"))
    return list(
        dict.fromkeys(sentence for sentence in candidates if 40 < len(sentence) < 200 and sentence.endswith("."))
    )


def load_sentiment(data_directory: Path, output_directory: Path) -> tuple[Examples, Examples]:
    train, test = (sst2.read_examples(data_directory / f"sst2-{split}.txt") for split in ("train", "test"))
    return [{"text": text, "label": label} for label, text in train], [
        {"text": text, "label": label} for label, text in test
    ]


def load_sentences(data_directory: Path, output_directory: Path) -> tuple[Examples, Examples]:
    return _split_examples([{"text": text} for text in _read_sentences(data_directory)])


def load_entities(data_directory: Path) -> Examples:
    """Return the labeled sentences of WikiGold."""
    blocks = (data_directory / "wikigold.conll.txt").read_text("utf-8").strip().split("\n\n")
    sentences = ([line.split() for line in block.splitlines()] for block in blocks if "-DOCSTART-" not in block)
    return [{"tokens": [word for word, _ in rows], "tags": [tag for _, tag in rows]} for rows in sentences]


def load_translations(data_directory: Path, output_directory: Path) -> tuple[Examples, Examples]:
    train, test = _split_examples(
        [{"prompt": f"translate English to German: {text}"} for text in _read_sentences(data_directory)]
    )
    return train[::3], test[:200]


def load_passages(data_directory: Path, output_directory: Path) -> tuple[Examples, Examples]:
    """Return each article's title with its first paragraph and those of the two preceding articles."""
    matches = re.findall(
        r"(?:^|\n\n)([^\n]{3,80})\n\n([^\n]{80,})", (data_directory / "wikipedia.txt").read_text("utf-8")
    )
    titles, texts = [title for title, _ in matches], [text[:300] for _, text in matches]
    return _split_examples(
        [{"query": titles[index], "passages": texts[index - 2 : index + 1]} for index in range(2, len(matches))]
    )


def synthesize_speech(data_directory: Path, output_directory: Path) -> tuple[Examples, Examples]:
    """Return sentences with audio files that espeak-ng writes to ``output_directory``."""
    simple_sentences = [text for text in _read_sentences(data_directory) if re.fullmatch(r"[A-Z][a-z ,]+\.", text)]
    examples = [{"audio": f"{index}.wav", "text": text} for index, text in enumerate(simple_sentences[:400])]
    for example in examples:
        subprocess.run(
            ["espeak-ng", "-v", "en-us", "-s", "150", "-w", output_directory / example["audio"], example["text"]],
            check=True,
        )
    return _split_examples(examples)


def load_photos(data_directory: Path, output_directory: Path) -> tuple[Examples, Examples]:
    """Return one photo of each of the 500 even classes: 200 for calibration and 300 for evaluation."""
    files = sorted(file for file in (data_directory / "photos").iterdir() if file.suffix.lower() == ".jpeg")
    examples = [{"image": str(files[label].resolve()), "label": label} for label in range(0, len(files), 2)]
    return [example for example in examples if example["label"] % 20 < 8], [
        example for example in examples if example["label"] % 20 >= 8
    ]
