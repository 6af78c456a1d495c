"""The dense int8 baseline of `bench`."""

import onnx
import torch
import transformers

from astra_fx.integrations.onnxruntime_baseline import OnnxModel, write_int8_model
from tests import utils


@torch.no_grad()
def test_int8_model_is_fused_and_does_not_saturate_on_large_weights(tmp_path):
    sizes = {"vocab_size": 50, "dim": 64, "hidden_dim": 64, "n_layers": 1, "n_heads": 2}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes)).eval()
    for layer in (model.pre_classifier, model.classifier):
        layer.weight.copy_(torch.randn_like(layer.weight).sign() / 8)
    batch = {"input_ids": torch.randint(50, (8, 6)), "attention_mask": torch.ones(8, 6, dtype=torch.long)}
    assert write_int8_model(model, [batch], path := tmp_path / "model.onnx")
    assert utils.compute_relative_error(OnnxModel(path, model)(**batch)["logits"], model(**batch).logits) < 0.05
    assert "QAttention" in {node.op_type for node in onnx.load(path).graph.node}
    assert list(tmp_path.iterdir()) == [path]
