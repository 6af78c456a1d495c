import warnings

import pytest
import torch

import astra_fx
from astra_fx.runtime import compiler, step
from tests import models, utils


@pytest.fixture
def clear_kernel_cache(monkeypatch):
    monkeypatch.setattr(compiler, "_kernels", {})
    monkeypatch.setattr(compiler, "_unsupported_device_types", set())


def test_kernels_are_reused_across_shapes_and_learning_rates(clear_kernel_cache):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for hidden_features in (8, 32, 100):
            model = astra_fx.sparsify(models.create_mlp(hidden_features=hidden_features), steps=30, compile=True)
            optimizer = torch.optim.AdamW(model.parameters())
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=30)
            models.train_mlp(model, optimizer, 30, on_step=scheduler.step)
    assert len(compiler._kernels) == 5
    assert all("_inductor" in kernel.__qualname__ for kernel in compiler._kernels.values())


@pytest.mark.parametrize("size", [1, 2, 15, 16, 17, 1000, 1_000_003, 2_000_001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_update_in_place_matches_eager_at_any_size(size, dtype):
    weight, thresholds = torch.randn(size).to(dtype), torch.rand(size).bfloat16()
    scalars = torch.tensor([0.5, 0.3])
    expected = step.shrink_weight(weight, thresholds, scalars)
    compiler.update_in_place(step.shrink_weight, weight, thresholds, scalars, True)
    assert weight.equal(expected)


def test_step_warns_once_and_runs_eagerly_without_compiler(clear_kernel_cache):
    model, reference = (
        astra_fx.sparsify(models.create_mlp(), steps=30, compile=compiled) for compiled in (True, False)
    )
    broken_config = {"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}
    with torch._inductor.config.patch(broken_config), pytest.warns(UserWarning, match="runs eagerly") as records:
        models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), 30)
    models.train_mlp(reference, torch.optim.Adam(reference.parameters(), 1e-2), 30)
    assert sum("astra_fx" in str(warning.message) for warning in records) == 1
    assert utils.has_same_state(model, reference)
    assert astra_fx.verify(model)


@pytest.mark.parametrize(
    ("steps", "is_compiled_early", "is_compiled_late"), [(30, False, False), (10**6, True, True), (None, False, True)]
)
def test_step_compiles_by_default_only_above_min_cost(
    clear_kernel_cache, monkeypatch, steps, is_compiled_early, is_compiled_late
):
    monkeypatch.setattr("astra_fx.runtime.search.MIN_COMPILE_COST", 4e6)  # 40 steps of this model.
    model = astra_fx.sparsify(models.create_mlp(), steps=steps, warmup=0)
    optimizer = torch.optim.AdamW(model.parameters())
    models.train_mlp(model, optimizer, 15)
    assert bool(compiler._kernels) == is_compiled_early
    models.train_mlp(model, optimizer, (steps and 15) or 30)
    assert bool(compiler._kernels) == is_compiled_late


@pytest.mark.parametrize("pattern", ["2:4", "75%", "75%/global", "75%/row", "50%/4x4", "50%/channel"])
def test_compiled_run_matches_eager_loss(pattern):
    losses = []
    for compiled in (True, False):
        model = astra_fx.sparsify(models.create_mlp(), pattern, steps=40, compile=compiled)
        losses.append(models.train_mlp(model, torch.optim.AdamW(model.parameters(), 1e-2), 40))
        assert astra_fx.verify(model)
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize("size", [16, 32, 4096])
def test_update_in_place_matches_eager_with_16_lanes(size, monkeypatch):
    monkeypatch.setattr(compiler, "_LANES", {"cpu": 16})
    weight, thresholds, scalars = torch.randn(size), torch.rand(size).bfloat16(), torch.tensor([0.5, 0.3])
    expected = step.shrink_weight(weight, thresholds, scalars)
    compiler.update_in_place(step.shrink_weight, weight, thresholds, scalars, True)
    assert weight.equal(expected)
    assert size == 16 or any(key[2][0][1] == ("n", 16) for key in compiler._kernels)
