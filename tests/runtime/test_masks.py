"""A frozen search keeps one bit per weight, in memory and in the checkpoint."""

import gc
import io
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import astra_fx
from astra_fx.runtime import masks
from astra_fx.runtime.sparse_module import get_searches
from tests import models, utils


@pytest.mark.parametrize("shape", [(1, 4), (2, 4), (3, 7), (16, 32), (4, 8, 3, 3), (0, 8)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_apply_mask_zeroes_exactly_the_masked_elements(shape, transposed):
    generator = torch.Generator().manual_seed(0)
    values, mask = torch.randn(shape, generator=generator), torch.rand(shape, generator=generator) < 0.5
    if transposed:
        values, mask = values.transpose(0, 1), mask.transpose(0, 1)
    expected, packed = values.masked_fill(mask, 0), masks.pack_mask(mask)
    masks.apply_mask(values, packed, compiled=False)
    assert values.equal(expected)
    assert masks.unpack_mask(packed, mask.shape).equal(mask)


def count_tensor_bytes(root, excluded):
    """Return the bytes of all tensors that are reachable from ``root`` without passing through ``excluded``."""
    visited, pending, byte_count = set(map(id, excluded)), [root], 0
    while pending:
        value = pending.pop()
        if id(value) in visited or isinstance(value, type | types.FunctionType | types.ModuleType):
            continue
        visited.add(id(value))
        if isinstance(value, torch.Tensor):
            byte_count += value.untyped_storage().nbytes()
        else:
            pending += gc.get_referents(value)
    return byte_count


def count_checkpoint_bytes(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return file.tell()


@pytest.mark.parametrize("options", [{}, {"rho": 0.9}, {"method": "srste"}, {"method": "gmp"}], ids=str)
def test_frozen_state_is_within_five_percent_of_dense_run(options):
    torch.manual_seed(0)
    model, dense = astra_fx.sparsify(nn.Linear(256, 256), steps=24, **options), nn.Linear(256, 256)
    optimizer, dense_optimizer = (torch.optim.AdamW(module.parameters(), 1e-2) for module in (model, dense))
    for module, module_optimizer, step_count in ((model, optimizer, 40), (dense, dense_optimizer, 1)):
        for batch in torch.randn(step_count, 16, 256):
            module.zero_grad()
            module(batch).square().mean().backward()
            module_optimizer.step()
    assert model.search.state.frozen
    assert count_checkpoint_bytes(optimizer) <= 1.05 * count_checkpoint_bytes(dense_optimizer)
    assert 0 < count_tensor_bytes(model.search, model.parameters()) <= 0.05 * 2 * dense.weight.nbytes


def test_frozen_checkpoint_preserves_certificate():
    sparse_models = [astra_fx.sparsify(models.create_mlp(), steps=100) for _ in range(2)]
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-2) for model in sparse_models]
    models.train_mlp(sparse_models[0], optimizers[0], 100)
    sparse_models[1].load_state_dict(sparse_models[0].state_dict())
    torch.save(optimizers[0].state_dict(), file := io.BytesIO())
    optimizers[1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for model, optimizer in zip(sparse_models, optimizers, strict=True):
        models.train_mlp(model, optimizer, 64, start=100)
    expected, actual = (astra_fx.report(model)["0.weight"] for model in sparse_models)
    assert actual.certificate == expected.certificate
    assert sparse_models[1][0].search.get_mean_lambda() == expected.lam > 0


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("method", ["astra", "srste", "fixed"])
def test_frozen_distributed_checkpoint_loads_into_new_run(method, tmp_path):
    def create_run():
        model = (
            utils.prune_by_magnitude_(models.create_mlp(), "0.weight", "2.weight")
            if method == "fixed"
            else models.create_mlp()
        )
        return astra_fx.sparsify(model, steps=20, method=method), torch.optim.SGD(model.parameters(), 0.1)

    saved, resumed = create_run(), create_run()
    models.train_mlp(*saved, 20)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*saved), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip(("model", "optimizer"), get_state_dict(*resumed), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert all(search.state.frozen and search.state.step_count == 20 for search in get_searches(resumed[0]))
    for run in (saved, resumed):
        models.train_mlp(*run, 3)
    assert utils.has_same_state(saved[0], resumed[0])
