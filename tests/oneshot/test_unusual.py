"""Tests of `prune` on architectures and model variants that tests/models.py does not cover."""

import copy
import re

import pytest
import torch
import transformers
from torch import nn

import astra_fx
from tests import models, utils

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
CONFIGS = {
    "xlm": {"emb_dim": 32, "n_layers": 2, "n_heads": 2, "vocab_size": 64},
    "xlnet": {"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 64, "vocab_size": 64},
    "recurrent_gemma": {**SIZES, "num_hidden_layers": 3, "lru_width": 32},
    "granitemoe": {**SIZES, "num_hidden_layers": 1, "num_local_experts": 2},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_prune_covers_attention_weights_and_checkpoint_verifies(name, tmp_path):
    dense = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **CONFIGS[name])).eval()
    inputs = {"input_ids": torch.randint(3, 64, (8, 24)), "attention_mask": torch.ones(8, 24, dtype=torch.long)}
    model = copy.deepcopy(dense)
    report = astra_fx.prune(model, [inputs])
    assert {
        row.name for row in report.rows if not row.pattern and re.search(r"\.[qkvo](_\w+)?(\.weight)?$", row.name)
    } == set()
    assert "no data reached" not in str(report)
    model.save_pretrained(tmp_path)
    assert astra_fx.verify(tmp_path)


class PerHeadEinsum(nn.Module):
    def __init__(self, equation, shape):
        super().__init__()
        self.equation, self.per_head_weight = equation, nn.Parameter(torch.randn(16, 2, 8))
        self.shape = shape

    def forward(self, x):
        return torch.einsum(self.equation, x.view(-1, *self.shape), self.per_head_weight).flatten(1)


@pytest.mark.parametrize(
    ("equation", "shape"), [("bh,hnd->bnd", [16]), ("bnd,hnd->bh", [2, 8]), ("bad,had->bh", [2, 8])]
)
def test_prune_of_per_head_einsum_matches_linear(equation, shape):
    model, reference, x = (
        PerHeadEinsum(equation, shape),
        nn.Linear(16, 16, bias=False),
        models.create_correlated_inputs(),
    )
    reference.weight.data = model(torch.eye(16)).detach().T.contiguous()
    for module in (model, reference):
        astra_fx.prune(module, [x])
    torch.testing.assert_close(model(x), reference(x), atol=1e-3, rtol=1e-3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.empty = models.create_mlp(out_features=16), nn.Parameter(torch.zeros(0, 16))

    def forward(self, state):
        return {"ids": state["ids"], "x": self.layers(state["x"]) + (state["x"] @ self.empty.T).sum()}


def test_prune_supports_leading_integer_output_and_empty_weight():
    model = nn.Sequential(Block(), Block())
    astra_fx.prune(
        model,
        [models.create_correlated_inputs()],
        forward=lambda module, x: module({"ids": torch.arange(len(x)), "x": x}),
    )
    assert len(astra_fx.verify(model).sparse) == 5


def test_prune_traces_indexing_under_vmap():
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    def forward(model, x):
        with TransformGetItemToIndex():
            rows = torch.vmap(lambda index: x[index, index])(torch.arange(16))
        return model(x * rows)

    assert (
        astra_fx.prune(models.create_mlp(), [models.create_correlated_inputs()], forward=forward)["2.weight"].sparsity
        == 0.5
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_prune_rejects_torchscript_and_meta_weights():
    model, x = utils.prune_by_magnitude_(models.create_mlp(), "2.weight"), models.create_correlated_inputs()
    scripted = torch.jit.script(model)
    for call in (lambda module: astra_fx.prune(module, [x]), astra_fx.sparsify, astra_fx.accelerate):
        with pytest.raises(TypeError, match="work on the Python model"):
            call(scripted)
    assert astra_fx.verify(scripted)
    with pytest.raises(RuntimeError, match="before accelerate"):
        torch.jit.trace(astra_fx.accelerate(model, force=True), x)
    with pytest.raises(ValueError, match="pass device="):
        astra_fx.prune(models.create_mlp().to("meta"), [x])


@pytest.mark.filterwarnings("ignore")
def test_verify_supports_torch_ao_quantized_layers():
    model = models.create_mlp()
    astra_fx.prune(model, [models.create_correlated_inputs()])
    assert list(astra_fx.verify(torch.ao.quantization.quantize_dynamic(model)).sparse) == ["0.weight", "2.weight"]
