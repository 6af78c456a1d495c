"""Plan caching, backend verification and the choice by token count, on mocks."""

import functools
import gc
import pickle

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.kernels.cuda import cusparselt_plan, tuning, verification
from astra_fx.kernels.cuda.cutlass import CutlassBackend
from tests import utils
from tests.cuda_mocks import FLOAT8, clear_caches


def create_layer(quantized_dtype=None, **options):
    """Return an accelerated layer, and a function that checks it at a token count."""
    layer = utils.prune_by_magnitude_(nn.Linear(64, 64), "weight").bfloat16().requires_grad_(False)
    if quantized_dtype:
        astra_fx.quantize(layer, [torch.randn(64, 64).bfloat16()], dtype=quantized_dtype)
    multiply_dense = functools.partial(nn.functional.linear, weight=layer.weight, bias=layer.bias)

    def check_output(token_count):
        x = torch.randn(token_count, 64).bfloat16()
        assert utils.compute_relative_error(layer(x), multiply_dense(x)) < 0.06

    return astra_fx.accelerate(layer, force=True, **options), check_output


def get_notes(layer):
    return "; ".join(astra_fx.report(layer)["weight"].notes)


def raise_error(*_):
    raise NotImplementedError("no kernel for this CUDA")


@pytest.fixture
def tune_small_layers(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_TUNED_NUMEL", 0)
    monkeypatch.setattr(tuning, "TOKEN_COUNTS", (16, 128, 512))


def test_plans_are_reused_and_algorithms_are_timed_once_per_power_of_two(mock_cuda):
    _, check_output = create_layer()
    mock_cuda.calls.clear()
    for token_count in (136, 200, 256):
        check_output(token_count)
    assert mock_cuda.calls["search"] == 1
    mock_cuda.calls.clear()
    mock_cuda.stream = 1234
    check_output(200)
    assert mock_cuda.calls == {"nvmath": 1}
    assert vars(mock_cuda.bindings.launches[-1]) == {"config": mock_cuda.bindings.FASTEST_CONFIG, "stream": 1234}


def test_layers_of_one_shape_keep_their_own_bias(mock_cuda):
    for _, check_output in [create_layer(), create_layer()] * 2:
        check_output(8)


def test_nothing_is_timed_during_capture_or_in_deterministic_mode(mock_cuda, monkeypatch):
    _, check_output = create_layer()
    mock_cuda.is_capturing = True
    check_output(300)
    mock_cuda.is_capturing = False
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        check_output(300)
    assert [launch.config for launch in mock_cuda.bindings.launches[-2:]] == [0, 0]
    check_output(300)
    assert mock_cuda.bindings.launches[-1].config == mock_cuda.bindings.FASTEST_CONFIG


def test_incorrect_algorithm_is_not_selected(mock_cuda):
    mock_cuda.bindings.incorrect_config = mock_cuda.bindings.FASTEST_CONFIG
    layer, check_output = create_layer()
    check_output(300)
    assert not get_notes(layer)


def test_evicted_plans_release_their_descriptors(mock_cuda):
    create_layer()
    assert len(mock_cuda.bindings.objects) > 1
    cusparselt_plan._get_cached_plan.cache_clear()
    gc.collect(0)
    assert len(mock_cuda.bindings.objects) == 1  # The handle.


@pytest.mark.parametrize(("failure", "reason"), [("raises", "NotImplementedError: no kernel"), ("differs", "differs")])
def test_failing_backend_is_dropped_with_the_reason(mock_cuda, failure, reason):
    if failure == "raises":
        mock_cuda.bindings.matmul = raise_error
    else:
        mock_cuda.bindings.incorrect_config = 0
    layer, check_output = create_layer()
    mock_cuda.calls.clear()
    check_output(5)
    assert mock_cuda.calls == {"torch": 1}
    assert "through nvmath was dropped" in get_notes(layer)
    assert reason in get_notes(layer)


def test_backend_that_ignores_its_epilogue_is_dropped(mock_cuda):
    mock_cuda.bindings.matmul_desc_set_attribute = lambda *_: None
    assert "nvmath was dropped: its result differs" in get_notes(create_layer()[0])


def test_float8_falls_back_from_torchao_to_cusparselt_and_then_stays_dense(mock_cuda, monkeypatch):
    assert astra_fx.report(create_layer(float8=True)[0])["weight"].kernel == "torchao float8"
    clear_caches()
    mock_cuda.to_sparse_semi_structured_cutlass_sm9x_f8 = raise_error
    layer, check_output = create_layer(float8=True)
    check_output(5)
    assert astra_fx.report(layer)["weight"].kernel == "cuSPARSELt float8"
    assert "torchao was dropped" in get_notes(layer)
    clear_caches()
    monkeypatch.setattr(torch, "_cslt_compress", raise_error)
    layer, check_output = create_layer(float8=True)
    check_output(5)
    assert get_notes(layer).startswith("runs dense: torchao was dropped")


@pytest.mark.parametrize(
    ("capability", "kernel"),
    [((7, 5), None), ((8, 0), "cuSPARSELt"), ((8, 9), "cuSPARSELt float8"), ((10, 0), "cuSPARSELt float8")],
)
def test_float8_model_uses_what_the_architecture_supports(mock_cuda, capability, kernel):
    mock_cuda.capability = capability
    layer, check_output = create_layer(FLOAT8)
    check_output(5)
    assert astra_fx.report(layer)["weight"].kernel == kernel


def test_running_out_of_memory_drops_no_backend(mock_cuda):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    mock_cuda.bindings.matmul = run_out_of_memory
    with pytest.raises(torch.OutOfMemoryError):
        create_layer()
    assert not verification._failures


def test_packed_data_is_checked_again_in_another_process(mock_cuda):
    _, check_output = create_layer(FLOAT8)
    clear_caches()
    mock_cuda.rowwise_scaled_linear_sparse_cutlass_f8f8 = raise_error
    with pytest.raises(RuntimeError, match=r"torchao was dropped.*accelerate the model on this device"):
        check_output(5)


@pytest.mark.parametrize(
    ("quantized_dtype", "sparse_call"), [(None, "nvmath"), (torch.int8, "nvmath"), (FLOAT8, "cutlass")], ids=str
)
def test_operator_selects_the_backend_by_token_count(mock_cuda, tune_small_layers, quantized_dtype, sparse_call):
    mock_cuda.get_seconds = lambda layout, token_count: token_count if layout == "dense" else 100
    layer, check_output = create_layer(quantized_dtype)
    assert "by token count: dense from 1, " in get_notes(layer)
    for token_count in (1, 127, 128, 600):
        mock_cuda.calls.clear()
        check_output(token_count)
        assert bool(mock_cuda.calls[sparse_call]) == (token_count >= 128)


@pytest.mark.parametrize(("quantized_dtype", "has_dense_copy"), [(None, False), (torch.int8, True)], ids=str)
def test_dense_half_copy_needs_spare_memory(mock_cuda, tune_small_layers, quantized_dtype, has_dense_copy):
    mock_cuda.has_spare_memory = False
    mock_cuda.get_seconds = lambda layout, token_count: token_count if layout == "dense" else 100
    assert ("dense from" in get_notes(create_layer(quantized_dtype)[0])) == has_dense_copy


@pytest.mark.parametrize("capability", [(9, 0), (10, 0)])
def test_unpickled_weight_keeps_the_format_that_an_exported_program_names(mock_cuda, tune_small_layers, capability):
    mock_cuda.get_seconds = lambda layout, token_count: token_count if layout == "dense" else 100
    layer, _ = create_layer(FLOAT8)
    state, x = pickle.dumps(layer), torch.randn(200, 64).bfloat16()
    expected = layer(x)
    clear_caches()
    mock_cuda.capability, mock_cuda.get_seconds = capability, lambda layout, token_count: 1
    restored = pickle.loads(state)
    assert restored.weight.descriptor.spec == layer.weight.descriptor.spec
    assert utils.compute_relative_error(restored(x), expected) < 0.01


def test_backend_that_fails_only_at_many_tokens_is_dropped(mock_cuda, tune_small_layers, monkeypatch):
    multiply = CutlassBackend.compute_product
    monkeypatch.setattr(CutlassBackend, "compute_product", lambda x, *others: multiply(x, *others) * (len(x) < 512))
    layer, check_output = create_layer(FLOAT8)
    check_output(512)
    assert "torchao was dropped" in get_notes(layer)


@pytest.mark.parametrize(
    ("seconds", "must_end_sparse", "expected"),
    [
        ({"a": [1.02, 1, 1], "dense": [1, 2, 2]}, False, ((0, "a"),)),
        ({"a": [2, 2, 2], "dense": [1, 1, 1]}, False, ((0, "dense"),)),
        ({"a": [2, 2, 2], "dense": [1, 1, 1]}, True, ((0, "dense"), (512, "a"))),
        ({"a": [3, 1, 1.5], "b": [3, 1.1, 1], "dense": [1, 2, 2]}, False, ((0, "dense"), (128, "b"))),
        ({"a": [1, 2, 1], "b": [2, 1, 2]}, False, ((0, "a"), (128, "b"), (512, "a"))),
    ],
)
def test_schedule_has_at_most_two_layouts(seconds, must_end_sparse, expected):
    assert tuning.compute_schedule(seconds, must_end_sparse=must_end_sparse) == expected
