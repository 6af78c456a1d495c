import json

import pytest
import torch

from astra_fx.cli import main
from tests.integrations.checkpoints import (
    LINES,
    SHORT_RUN_OPTIONS,
    create_sentences,
    save_bert,
    save_checkpoint,
    write_jsonl,
)


@pytest.fixture(scope="session")
def qwen_directory(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3", torch.bfloat16)


@pytest.fixture(scope="session")
def text_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("\n".join(LINES))
    return path


@pytest.fixture(scope="session")
def pruned_directory(qwen_directory, text_path, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("pruned") / "out"
    options = ["--out", str(output_directory), "--data", str(text_path), *SHORT_RUN_OPTIONS]
    assert main(["prune", str(qwen_directory), *options]) == 0
    return output_directory


@pytest.fixture(scope="session")
def pairs_path(tmp_path_factory):
    records = [
        {"query": query, "passage": passage}
        for query, passage in zip(create_sentences(60), create_sentences(60, 1), strict=True)
    ]
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", records)


@pytest.fixture(scope="session")
def packed_directory(pairs_path, tmp_path_factory):
    """A reranker at 7:8 in int8, which is close to its dense model."""
    directory = tmp_path_factory.mktemp("packed")
    options = ["--data", str(pairs_path), "--int8", "--pattern", "7:8"]
    model_directory = save_bert(directory / "dense", num_labels=1)
    assert main(["prune", str(model_directory), "--out", str(directory / "out"), *options]) == 0
    return directory / "out"


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments, exit_code=0):
        """Return the JSON output, or stderr if ``exit_code`` is 2. ``exit_code=None`` accepts both 0 and 1."""
        capsys.readouterr()
        actual_code, captured = main([*map(str, arguments), "--json"]), capsys.readouterr()
        assert actual_code in ((0, 1) if exit_code is None else (exit_code,)), captured.err
        return captured.err if exit_code == 2 else json.loads(captured.out)

    return run_command
