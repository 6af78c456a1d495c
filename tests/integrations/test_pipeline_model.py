import pytest
import torch

from astra_fx.export.onnx.graph_io import create_dynamic_shapes
from astra_fx.integrations.pipeline_model import PipelineModel
from tests.integrations.checkpoints import create_sentences, save_bert

sentence_transformers = pytest.importorskip("sentence_transformers")


def create_inputs(pipeline, texts):
    return {key: value for key, value in pipeline.preprocess(texts).items() if isinstance(value, torch.Tensor)}


@torch.no_grad()
def test_traced_splade_pipeline_matches_encode_at_another_length(tmp_path):
    pipeline = sentence_transformers.SparseEncoder(str(save_bert(tmp_path, "ForMaskedLM")), device="cpu").eval()
    example, texts = create_inputs(pipeline, ["w1 w2", "w3"]), create_sentences(5)
    program = torch.export.export(PipelineModel(pipeline), (), example, dynamic_shapes=create_dynamic_shapes(example))
    embeddings = program.module()(**create_inputs(pipeline, texts))["sentence_embedding"]
    torch.testing.assert_close(embeddings, pipeline.encode(texts).to_dense())


@torch.no_grad()
def test_cross_encoder_returns_logits_and_predicted_scores(tmp_path):
    pipeline = sentence_transformers.CrossEncoder(str(save_bert(tmp_path, num_labels=1)), device="cpu").eval()
    pairs = list(zip(create_sentences(5), create_sentences(5, 1), strict=True))
    outputs = PipelineModel(pipeline)(**create_inputs(pipeline, pairs))
    torch.testing.assert_close(outputs["scores"][:, 0], pipeline.predict(pairs, convert_to_tensor=True))
    torch.testing.assert_close(outputs["logits"].sigmoid(), outputs["scores"])
