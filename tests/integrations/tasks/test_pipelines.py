"""sentence-transformers pipelines: each reported metric is compared with the library's own outputs."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import astra_fx
from astra_fx.integrations.metrics import compute_rank_correlation
from tests.integrations.checkpoints import ENCODER_CONFIG, create_sentences, create_tokenizer, save_bert, write_jsonl

library = pytest.importorskip("sentence_transformers")
modules = library.sentence_transformer.modules
DOCUMENTS = list(dict.fromkeys(create_sentences(30, 1)))
QUERIES = [" ".join(document.split()[:3]) for document in DOCUMENTS[:20]]
PAIRS = list(zip(QUERIES, DOCUMENTS, strict=False))
PROMPTS = {"query": "w1 w2 ", "document": "w3 "}


def save_qwen(directory, head):
    torch.manual_seed(0)
    template = "{% for message in messages %}{{ message.content }} w9 {% endfor %}"
    create_tokenizer(chat_template=template).save_pretrained(directory)
    sizes = {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2, "pad_token_id": 0}
    getattr(transformers, f"Qwen3{head}")(transformers.Qwen3Config(**ENCODER_CONFIG, **sizes)).save_pretrained(
        directory
    )
    return str(directory)


def save_pipeline(pipeline, directory):
    pipeline.save(str(directory), create_model_card=False)
    return pipeline


def set_architecture(directory, name):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"architectures": [name]}))


def save_causal_embedder(directory):
    stages = [modules.Transformer(save_qwen(directory / "bare", "Model")), modules.Pooling(32, "lasttoken")]
    pipeline = save_pipeline(library.SentenceTransformer(modules=stages, prompts=PROMPTS), directory)
    set_architecture(directory, "Qwen3ForCausalLM")
    return pipeline


def save_splade(directory):
    return save_pipeline(library.SparseEncoder(str(save_bert(directory / "bare", "ForMaskedLM"))), directory)


def save_colbert(directory):
    bare_directory = str(save_bert(directory / "bare", "Model"))
    return save_pipeline(library.MultiVectorEncoder(bare_directory, prompts=PROMPTS), directory)


def save_inline_colbert(directory):
    weights = load_file(save_bert(directory, "Model") / "model.safetensors")
    weights = {f"bert.{name}": tensor for name, tensor in weights.items()} | {"linear.weight": torch.randn(16, 32)}
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    set_architecture(directory, "HF_ColBERT")
    return library.MultiVectorEncoder(str(directory))


def save_causal_reranker(directory):
    transformer = modules.Transformer(save_qwen(directory / "bare", "ForCausalLM"), transformer_task="text-generation")
    return save_pipeline(
        library.CrossEncoder(modules=[transformer, library.cross_encoder.modules.LogitScore(4, 5)]), directory
    )


def save_modular_reranker(directory, score_count=1):
    head = modules.Dense(32, score_count, module_output_name="scores")
    stages = [modules.Transformer(str(save_bert(directory / "bare", "Model"))), modules.Pooling(32), head]
    return save_pipeline(library.CrossEncoder(modules=stages), directory)


def write_beir_directory(directory):
    (directory / "qrels").mkdir(parents=True)
    for name, texts in (("queries", QUERIES), ("corpus", DOCUMENTS)):
        write_jsonl(
            directory / f"{name}.jsonl", [{"_id": str(index), "text": text} for index, text in enumerate(texts)]
        )
    rows = [f"{index}\t{index}\t1" for index in range(len(QUERIES))]
    (directory / "qrels" / "test.tsv").write_text("\n".join(["query-id\tcorpus-id\tscore", *rows, "0\t25\t0"]))
    return directory


def compute_expected_metrics(query_encoder, document_encoder):
    """Return nDCG@10 and recall@10, where document ``i`` is the only relevant one for query ``i``."""
    scores = query_encoder.similarity(query_encoder.encode_query(QUERIES), document_encoder.encode_document(DOCUMENTS))
    ranks = (scores > scores.diagonal()[:, None]).sum(1)
    return [float(((ranks < 10) / torch.log2(ranks + 2)).mean()), float((ranks < 10).float().mean())]


@pytest.mark.parametrize("save_encoder", [save_causal_embedder, save_splade, save_colbert, save_inline_colbert])
def test_prune_keeps_head_and_reports_retrieval_metrics(save_encoder, pairs_path, run_cli, tmp_path):
    dense = save_encoder(tmp_path / "dense")
    options = ["--data", pairs_path, "--eval-data", write_beir_directory(tmp_path / "beir"), "--method", "wanda"]
    result = run_cli(
        "prune", tmp_path / "dense", "--out", tmp_path / "out", *options, "--distill-steps", 2, exit_code=None
    )
    sparse, quality = astra_fx.sentence_transformer(tmp_path / "out"), result["quality"][:4]
    assert type(sparse) is type(dense)
    assert type(astra_fx.from_pretrained(tmp_path / "out")) is type(dense.transformers_model)
    names = ["nDCG@10", "recall@10", "nDCG@10 on the dense index", "recall@10 on the dense index"]
    assert [(entry["measure"], entry["records"]) for entry in quality] == [(name, len(QUERIES)) for name in names]
    assert [entry["before"] for entry in quality] == pytest.approx(2 * compute_expected_metrics(dense, dense))
    expected = compute_expected_metrics(sparse, sparse) + compute_expected_metrics(sparse, dense)
    assert [entry["after"] for entry in quality] == pytest.approx(expected)
    assert any("the corpus again" in note for note in result["notes"])


def test_eval_reads_pairs_with_negatives_as_retrieval(run_cli, tmp_path):
    dense = save_causal_embedder(tmp_path / "dense")
    records = [{"query": query, "positive": document, "negative": DOCUMENTS[20:]} for query, document in PAIRS]
    result = run_cli("eval", tmp_path / "dense", "--data", write_jsonl(tmp_path / "data.jsonl", records))
    assert [result["nDCG@10"], result["recall@10"]] == pytest.approx(compute_expected_metrics(dense, dense))


@pytest.mark.parametrize("save_reranker", [save_causal_reranker, save_modular_reranker])
def test_prune_scores_reranker_through_its_modules(save_reranker, pairs_path, run_cli, tmp_path):
    dense = save_reranker(tmp_path / "dense")
    test_path = write_jsonl(tmp_path / "test.jsonl", [{"query": query, "passage": text} for query, text in PAIRS])
    options = ["--data", pairs_path, "--eval-data", test_path, "--method", "wanda", "--distill-steps", 2, "--int8"]
    result = run_cli("prune", tmp_path / "dense", "--out", tmp_path / "out", *options, exit_code=None)
    scores = [model.predict(PAIRS).tolist() for model in (astra_fx.sentence_transformer(tmp_path / "out"), dense)]
    assert result["task"] == "reranking"
    assert result["quality"][0]["after"] == pytest.approx(compute_rank_correlation("", *scores).value, abs=0.01)


def test_eval_classifies_with_modular_cross_encoder(run_cli, tmp_path):
    labels = save_modular_reranker(tmp_path, 3).predict(PAIRS).argmax(1).tolist()
    labels[0] = (labels[0] + 1) % 3
    records = [
        {"query": query, "passage": text, "label": label} for (query, text), label in zip(PAIRS, labels, strict=True)
    ]
    assert run_cli("eval", tmp_path, "--data", write_jsonl(tmp_path / "data.jsonl", records))["accuracy"] == 0.95


def test_prune_refuses_to_drop_custom_head(pairs_path, run_cli, tmp_path):
    set_architecture(save_bert(tmp_path / "dense"), "CustomRanker")
    error = run_cli("prune", tmp_path / "dense", "--data", pairs_path, "--out", tmp_path / "out", exit_code=2)
    assert "would drop 2 of its weights, such as classifier.bias" in error


def test_prune_refuses_pipeline_without_top_level_transformer(pairs_path, run_cli, tmp_path):
    (tmp_path / "modules.json").write_text('[{"path": "", "type": "sentence_transformers.models.Router"}]')
    assert "got a Router module" in run_cli("eval", tmp_path, "--data", pairs_path, exit_code=2)
