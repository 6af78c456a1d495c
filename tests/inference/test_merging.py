"""Siblings that share one packed matrix on CUDA."""

import copy
import pickle

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.inference.merging import merge_sibling_weights
from astra_fx.integrations.compilation import compile_model
from tests import models, utils
from tests.cuda_mocks import FLOAT8
from tests.inference.fusion.harness import RecordingBackend
from tests.inference.test_cuda_lowering import GatedBlock, list_gemms, pack_model


class Attention(nn.Module):
    """The siblings are declared in another order than they are called in."""

    def __init__(self):
        super().__init__()
        self.value, self.query, self.key = (nn.Linear(64, 64) for _ in range(3))
        self.head = nn.Linear(32, 3)

    def forward(self, x, with_query=True):
        heads = [layer(x).unflatten(-1, (2, 32)).transpose(1, 2) for layer in (self.key, self.value)]
        query = self.query(x).flatten().view(len(x), -1, 2, 32).transpose(1, 2) if with_query else heads[0]
        return self.head(nn.functional.scaled_dot_product_attention(query, *heads))


def create_model_pair(model, device, dtype, width, **options):
    x = torch.randn(2, 64, width).to(device, torch.bfloat16)
    separate = pack_model(model.to(device), x, dtype, **options)
    return separate, astra_fx.accelerate(copy.deepcopy(separate), force=True, merge=True), x


def count_buffers(model):
    return len({weight.packed_data.data_ptr() for weight in model.parameters() if hasattr(weight, "packed_data")})


@pytest.mark.parametrize(
    ("dtype", "options", "expected_sizes"),
    [
        *((dtype, {"method": "magnitude"}, [320, 128]) for dtype in (None, torch.int8, FLOAT8)),
        (FLOAT8, {"rotate": 32}, [256, 128, 64]),  # The narrow layer gets its own transform.
    ],
    ids=str,
)
@torch.no_grad()
def test_merged_siblings_are_stored_once_and_run_in_one_matmul(cuda_device, dtype, options, expected_sizes):
    separate, merged, x = create_model_pair(GatedBlock(), cuda_device, dtype, 128, include="*", **options)
    assert (count_buffers(separate), count_buffers(merged)) == (4, len(expected_sizes))
    assert all(a.equal(b) for a, b in zip(separate.parameters(), merged.parameters(), strict=True))
    backend = RecordingBackend()
    for model in (merged, backend.compile(merged)):
        assert utils.compute_relative_error(model(x), separate(x)) < 0.02
    assert [gemm["out_features"] for gemm in list_gemms(backend.graphs[0])] == expected_sizes


@pytest.mark.parametrize("with_query", [True, False])
@torch.no_grad()
def test_merged_matmul_adds_the_biases_if_it_has_them_all(cuda_device, with_query):
    separate, merged, x = create_model_pair(Attention(), cuda_device, None, 64, method="magnitude")
    backend = RecordingBackend()
    assert utils.compute_relative_error(backend.compile(merged)(x, with_query), separate(x, with_query)) < 0.02
    [gemm] = list_gemms(backend.graphs[0])
    assert (gemm["bias"] is not None) == with_query


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_copy_keeps_the_siblings_merged(cuda_device, copy_model):
    _, merged, x = create_model_pair(Attention(), cuda_device, torch.int8, 64, method="magnitude")
    duplicate = copy_model(merged)
    assert count_buffers(nn.ModuleList([merged, duplicate])) == 2
    assert duplicate(x).equal(merged(x))


@torch.no_grad()
def test_replaced_sibling_is_not_read_from_the_merged_matrix(cuda_device):
    (separate, merged, x), (other_separate, other_merged, _) = (
        create_model_pair(Attention(), cuda_device, None, 64, method="magnitude") for _ in range(2)
    )
    compiled = RecordingBackend().compile(merged)
    compiled(x)
    separate.value, merged.value = other_separate.value, other_merged.value
    assert utils.compute_relative_error(compiled(x), separate(x)) < 0.02
    merged.load_state_dict(other_separate.state_dict())
    assert utils.compute_relative_error(compiled(x), other_separate(x)) < 0.02


def test_only_the_scope_is_merged(cuda_device):
    model, _, _ = create_model_pair(
        nn.Sequential(GatedBlock()), cuda_device, None, 128, method="magnitude", include="*"
    )
    merge_sibling_weights(model, model[0].down)
    assert count_buffers(model) == 4


@torch.no_grad()
def test_compile_model_merges_siblings(cuda_device, monkeypatch):
    backend = RecordingBackend()
    monkeypatch.setattr("astra_fx.inference.precompiled.backend", lambda *args, **_: backend(*args))
    model, inputs = models.create_model("bert", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    input_ids = inputs["input_ids"].to(cuda_device)
    model = pack_model(model.to(cuda_device), input_ids, None, method="magnitude")
    expected = model(input_ids)[0]
    compile_model(model)
    assert utils.compute_relative_error(model(input_ids)[0], expected) < 0.03
    assert list_gemms(backend.graphs[0])[0]["out_features"] == 192
