import json

import pytest
import torch
import torch.nn.functional as F

import astra_fx.inference.cpu  # noqa: F401
from astra_fx.kernels.cpu import isa
from astra_fx.kernels.cpu.gemm import CpuSparseFloatKernel
from astra_fx.kernels.cpu.packing import pack_matrix
from astra_fx.kernels.cpu.packing_format import PackingFormat
from tests import utils

pytestmark = pytest.mark.skipif(not isa.get_host_isa(), reason="the CPU kernels do not support this CPU")


def create_stage(in_features, out_features, activations):
    defaults = {"form": "float32_2_4_16", "window": None, "grid": [0.0, 0.0], "reads": "", "rotation": 0}
    return defaults | {"inputs": in_features, "rows": out_features, "activations": activations}


def create_layer(out_features, in_features):
    weight = utils.apply_n_m_mask_(torch.randn(out_features, in_features), "2:4")
    tiles = pack_matrix(weight, PackingFormat.parse("float32_2_4_avx512_bf16"))
    bias, scale = torch.randn(2, out_features)
    return [tiles, None, None, bias, scale, None], lambda x: F.linear(x, weight) * scale + bias


def test_layers_chains_stages_and_repacks_each_weight_once(monkeypatch):
    (first_operands, first_layer), (second_operands, second_layer) = create_layer(12, 8), create_layer(5, 12)
    x, residual = torch.randn(3, 8), torch.randn(3, 5)
    program = json.dumps([create_stage(8, [12], ["relu"]), create_stage(12, [5], ["silu"])])
    arguments = x, first_operands + second_operands, residual, program
    expected = [F.silu(second_layer(first_layer(x).relu()) + residual)]
    torch.testing.assert_close(torch.ops.astra_fx.layers(*arguments), expected)
    torch.library.opcheck(torch.ops.astra_fx.layers.default, arguments, test_utils="test_faketensor")
    monkeypatch.setattr(CpuSparseFloatKernel, "pack_weight", None)
    torch.testing.assert_close(torch.ops.astra_fx.layers(*arguments), expected)


def test_layers_rejects_tiles_of_another_size():
    operands, _ = create_layer(12, 8)
    with pytest.raises(RuntimeError, match=r"tiles: expected \d+ bytes"):
        torch.ops.astra_fx.layers(torch.randn(3, 8), operands, None, json.dumps([create_stage(8, [100], [""])]))


def test_attention_applies_bias_and_causal_mask_to_grouped_heads():
    query, (key, value), bias = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 2, 5, 8), torch.randn(5, 5)
    scores = 0.5 * query @ key.repeat_interleave(2, 1).mT + bias
    probabilities = scores.masked_fill(torch.ones(5, 5, dtype=torch.bool).triu(1), -torch.inf).softmax(-1)
    y = torch.ops.astra_fx.attention(query, key, value, bias, True, 0.5, False)
    torch.testing.assert_close(y, probabilities @ value.repeat_interleave(2, 1))
    assert y.transpose(1, 2).is_contiguous()
