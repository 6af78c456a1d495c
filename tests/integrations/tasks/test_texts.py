"""The inputs and metrics of each text task, against independently computed values."""

import pytest
import torch
import transformers

import astra_fx
from astra_fx.integrations.data.sources import DataSource
from astra_fx.integrations.loading import load_unpacked_model
from astra_fx.integrations.tasks.base import TaskOptions
from astra_fx.integrations.tasks.registry import create_task
from tests.integrations.checkpoints import create_sentences, create_tokenizer, save_bert, save_checkpoint, write_jsonl


def load_task(directory, records, **options):
    """Return the model in ``directory``, its task, and the examples of ``records``."""
    model, source = (
        load_unpacked_model(directory),
        DataSource(str(write_jsonl(directory / "data.jsonl", records)), "train"),
    )
    task = create_task(model, directory, TaskOptions(**options), source)
    return model, task, task.sample_examples(source, 100)[0]


def decode_batches(model, task, examples):
    """Return the sorted decoded decode_batches of the calibration batches."""
    batches = task.create_batches(model, examples)
    return sorted(
        text for batch in batches for text in task.tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True)
    )


def test_create_batches_gives_encoder_one_row_per_example(tmp_path):
    assert decode_batches(
        *load_task(save_bert(tmp_path), [{"Sentence": text} for text in create_sentences(40)])
    ) == sorted(create_sentences(40))


def test_input_columns_keep_order_and_are_required_for_unknown_names(tmp_path):
    records = [{"left": "w1", "right": "w2"}]
    assert decode_batches(*load_task(save_bert(tmp_path), records, input_columns=("right", "left"))) == ["w2 w1"]
    with pytest.raises(ValueError, match="choose --field from left, right"):
        load_task(tmp_path, records)


@pytest.mark.parametrize(
    "record",
    [
        {"id": "x_0", "conversations": [{"from": "human", "value": "w1"}, {"from": "gpt", "value": "w2"}]},
        {"messages": [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]},
        {"prompt": "w1", "completion": "w2"},
        {"instruction": "w1", "input": "", "output": "w2"},
    ],
)
def test_causal_lm_applies_chat_template_to_conversation(tmp_path, record):
    template = "{% for m in messages %}{{ 'w8' if m.role == 'user' else 'w9' }} {{ m.content }} {% endfor %}"
    create_tokenizer(chat_template=template).save_pretrained(save_checkpoint(tmp_path, "llama"))
    assert decode_batches(*load_task(tmp_path, [record])) == ["w8 w1 w9 w2"]


def test_id_column_is_not_selected_as_text(tmp_path):
    with pytest.raises(ValueError, match="choose --field from id, turns"):
        load_task(save_checkpoint(tmp_path, "llama"), [{"id": "x_0", "turns": [["w1", "w2"]]}])


def test_predict_examples_keeps_order_and_ignores_padding(tmp_path):
    record = {"query": "w1 w2", "positive": create_sentences(2), "negative": create_sentences(40, 1)}
    model, task, examples = load_task(save_bert(tmp_path, num_labels=1), [record])
    unbatched_scores = [
        model(**task.tokenizer("w1 w2", text, return_tensors="pt")).logits.item()
        for text in create_sentences(2) + create_sentences(40, 1)
    ]
    assert task.predict_examples(model, examples) == pytest.approx(unbatched_scores, abs=1e-4)
    assert task.parse_targets(examples) == [1] * 2 + [0] * 40


def test_entity_f1_requires_exact_spans(tmp_path):
    directory = save_bert(tmp_path, "ForTokenClassification", id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    model, task, examples = load_task(
        directory, [{"tokens": ["w1", "w2", "w3", "w4"], "ner_tags": ["B-PER", "I-PER", "O", 1]}]
    )
    assert task.compute_task_metrics([[1, 0, 0, 1]], task.parse_targets(examples))[0].value == 0.5
    assert (
        task.predict_examples(model, examples)
        == model(torch.tensor([[1, 4, 5, 6, 7]])).logits[:, 1:].argmax(-1).tolist()
    )


def test_question_answering_predicts_highest_scoring_span(tmp_path):
    record = {"question": "w1", "context": "w2 w3 w4 w5", "answers": {"text": ["w3 w4"], "answer_start": [3]}}
    model, task, examples = load_task(save_bert(tmp_path, "ForQuestionAnswering"), [record])
    result = model(**task.tokenizer("w1", record["context"], return_tensors="pt"))
    spans = [(first, last) for first in range(4) for last in range(first, 4)]
    first, last = max(spans, key=lambda span: result.start_logits[0, 3 + span[0]] + result.end_logits[0, 3 + span[1]])
    assert task.predict_examples(model, examples) == [" ".join(record["context"].split()[first : last + 1])]
    assert task.compute_task_metrics(["w4 w5"], task.parse_targets(examples))[0].value == 0.5


def test_text_to_text_uses_target_as_labels_and_reference(tmp_path):
    model, task, examples = load_task(save_checkpoint(tmp_path, "t5"), [{"prompt": "w1 w2", "target": "w3 w4"}])
    assert task.create_batch(model, examples)["labels"].tolist() == [[6, 7]]
    assert task.compute_task_metrics(["w3 w4"], task.parse_targets(examples))[0].value == 1
    assert task.compute_task_metrics(["none"], task.parse_targets(examples))[0].value == 0


@pytest.mark.parametrize(
    ("head", "create_record", "metric_name"),
    [
        ("ForMaskedLM", lambda text: {"text": text}, "perplexity"),
        ("ForTokenClassification", lambda text: {"tokens": text.split()}, "entities kept"),
        ("ForQuestionAnswering", lambda text: {"question": "w1", "context": text}, "answers kept"),
    ],
)
def test_prune_writes_loadable_directory_for_each_task(run_cli, tmp_path, head, create_record, metric_name):
    data = [
        "--data",
        write_jsonl(tmp_path / "data.jsonl", map(create_record, create_sentences(30))),
        "--distill-steps",
        2,
    ]
    result = run_cli(
        "prune", save_bert(tmp_path / "dense", head), "--out", tmp_path / "out", "--int8", *data, exit_code=None
    )
    assert (result["quality"][0]["measure"], result["quality"][0]["records"]) == (metric_name, 6)
    assert isinstance(astra_fx.from_pretrained(tmp_path / "out"), getattr(transformers, f"Bert{head}"))


@pytest.mark.parametrize("options", [[], ["--int8"]])
def test_prune_preserves_sentence_transformers_pipeline(run_cli, tmp_path, options):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    modules = sentence_transformers.sentence_transformer.modules
    stages = [
        modules.Transformer(str(save_bert(tmp_path / "bare", "Model"))),
        modules.Pooling(32, "cls"),
        modules.Dense(32, 8),
        modules.Normalize(),
    ]
    (dense := sentence_transformers.SentenceTransformer(modules=stages)).save(
        str(tmp_path / "dense"), create_model_card=False
    )
    data = [
        "--data",
        write_jsonl(tmp_path / "data.jsonl", create_sentences(50)),
        "--eval-data",
        write_jsonl(tmp_path / "new.jsonl", create_sentences(30, 1)),
    ]
    result = run_cli("prune", tmp_path / "dense", "--out", tmp_path / "out", "--pattern", "3:4", *data, *options)
    sparse_pipeline = (
        astra_fx.sentence_transformer(tmp_path / "out")
        if options
        else sentence_transformers.SentenceTransformer(str(tmp_path / "out"))
    )
    cosines = (sparse_pipeline.encode(create_sentences(30, 1)) * dense.encode(create_sentences(30, 1))).sum(1)
    assert [entry["measure"] for entry in result["quality"]] == ["cosine", "neighbours kept"]
    assert result["quality"][0]["after"] == pytest.approx(cosines.mean(), abs=2e-3)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "w1", "query": "w2", "sentiment": 1}, "--field text for single texts, or --field query,text"),
        ({"content": "w1", "review": "w2"}, "choose --field from content, review"),
        ({"text": "w1", "category": 0, "sentiment": 1}, "choose --label from category, sentiment"),
    ],
)
def test_ambiguous_columns_are_refused_with_candidates(tmp_path, record, message):
    with pytest.raises(ValueError, match=message):
        load_task(save_bert(tmp_path), [record])


def test_label_column_is_selected_once_and_printed(tmp_path, capsys):
    records = [{"text": "w1", "score": 0}, {"text": "w2", "label": None, "score": 0}, {"text": "w3", "label": 1}]
    assert [example.label for example in load_task(save_bert(tmp_path), records)[2]] == [None, None, 1]
    assert "--field text --label label" in capsys.readouterr().err


@pytest.mark.parametrize(("labels", "expected"), [([1, 2, 0], [1, 2, 0]), ([1, 2, 3], [0, 1, 2]), ([1, 2], None)])
def test_numeric_class_names_are_resolved_for_the_whole_file(tmp_path, labels, expected):
    directory = save_bert(tmp_path, id2label={0: "1", 1: "2", 2: "3"})
    _, task, examples = load_task(directory, [{"text": "w1", "label": label} for label in labels])
    if expected:
        assert task.parse_targets(examples[:2]) == expected[:2]
    else:
        with pytest.raises(ValueError, match="may mean"):
            task.parse_targets(examples)


@pytest.mark.parametrize(
    ("name", "create_record"),
    [
        ("ForSequenceClassification", lambda text: {"text": text}),
        ("ForTokenClassification", lambda text: {"tokens": text.split()}),
        ("t5", lambda text: {"prompt": text, "target": text}),
        ("llama", lambda text: {"prompt": text, "completion": "w1"}),
    ],
)
def test_long_example_is_truncated_before_tokenization(tmp_path, monkeypatch, name, create_record):
    directory = save_bert(tmp_path, name) if name.startswith("For") else save_checkpoint(tmp_path, name)
    input_sizes, tokenize = [], transformers.PreTrainedTokenizerBase.__call__

    def record_input_size(self, *args, **kwargs):
        input_sizes.append(len(str((args, kwargs))))
        return tokenize(self, *args, **kwargs)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", record_input_size)
    actual, expected = (
        decode_batches(*load_task(directory, [create_record("w3 " + "w1 w2 " * count)], max_length=16))
        for count in (20_000, 20)
    )
    assert actual == expected
    assert max(input_sizes) < 5000


def test_non_finite_score_is_refused(tmp_path):
    _, task, examples = load_task(save_bert(tmp_path, num_labels=1), [{"text": "w1", "score": float("nan")}])
    with pytest.raises(ValueError, match="line 1 has the label nan"):
        task.parse_targets(examples)
