"""The CUDA kernels through `accelerate`: on a GPU if there is one, and otherwise on mocks."""

import copy
import pickle

import pytest
import torch
from torch import nn

import astra_fx
from astra_fx.inference import autotune
from astra_fx.kernels.cuda import cusparselt, runtime, tuning, verification
from astra_fx.kernels.cuda.backend import GemmShape
from tests import models, utils
from tests.cuda_mocks import FLOAT8

QUANTIZED_DTYPES = [None, torch.int8, FLOAT8]


@pytest.fixture
def device(cuda_device):
    return cuda_device


def skip_without_float8(device, dtype=FLOAT8):
    if dtype == FLOAT8 and runtime.get_capability(torch.device(device)) < (8, 9):
        pytest.skip("float8 needs compute capability 8.9")


def create_layers(device, dtype, quantized_dtype=None, shapes=((128, 64),)):
    skip_without_float8(device, quantized_dtype)
    layers = (utils.prune_by_magnitude_(nn.Linear(*shape), "weight") for shape in shapes)
    dense = nn.Sequential(*layers).to(device, dtype).requires_grad_(False)
    for layer in dense:
        layer.weight.masked_fill_(layer.weight == 0, -0.0)  # As a multiplication by a mask leaves them.
    if quantized_dtype:
        astra_fx.quantize(dense, [torch.randn(256, shapes[0][0]).to(dtype)], dtype=quantized_dtype)
    return dense


def accelerate_copy(model, **options):
    return astra_fx.accelerate(copy.deepcopy(model), force=True, **options)


def assert_close(actual, expected, tolerance=0.06):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).float().norm() <= tolerance * expected.float().norm()


def get_row(model, name="0.weight"):
    return astra_fx.report(model)[name]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, FLOAT8], ids=str)
@pytest.mark.parametrize("backend", verification.BACKENDS, ids=lambda backend: backend.name)
def test_every_applicable_backend_passes_its_check(device, backend, dtype):
    shape = GemmShape(torch.empty(0, device=device).device, dtype, 192, 256)
    with runtime.select_device(shape.device):
        assert not backend.is_applicable(shape) or verification._verify_backend(backend, shape) is None


@pytest.mark.parametrize("has_nvmath", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_layer_matches_dense_for_any_rows_and_strides(device, dtype, has_nvmath, monkeypatch):
    if not has_nvmath:
        monkeypatch.setattr(cusparselt, "is_nvmath_installed", lambda: False)
    dense = create_layers(device, dtype, shapes=[(64, 32)])
    packed = accelerate_copy(dense)
    assert get_row(packed).kernel == "cuSPARSELt"
    assert ("astra-fx[cuda]" in str(get_row(packed).notes)) != cusparselt.is_nvmath_installed()
    assert utils.has_same_state(packed, dense)
    storage = torch.randn(4097 * 64).to(device, dtype)
    inputs = [storage[: count * 64].view(count, 64) for count in (0, 1, 7, 4096)]
    for x in (*inputs, storage[1:1025].view(2, 8, 64), storage[:2560].view(8, 5, 64)[:, 0]):
        assert_close(packed(x), dense(x), 0.01)
        assert packed(x).is_contiguous()
    for autocast_dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(device, autocast_dtype):
            assert_close(packed(x), dense(x), 0.02)
    with pytest.raises(RuntimeError, match="expected 64 features"):
        packed(storage[:256].view(2, 128))


@pytest.mark.parametrize(("name", "layer_count"), [("gpt2", 8), ("bert", 13), ("encoder", 4)])
def test_whole_model_is_timed_packed_and_saved(device, name, layer_count, tmp_path, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(autotune, "_ROUND_COUNT", 1)
    dense, inputs = models.create_model(name)
    astra_fx.prune(dense.eval(), [inputs], method="magnitude")
    inputs = {key: x.to(device, torch.bfloat16 if x.is_floating_point() else None) for key, x in inputs.items()}
    packed = accelerate_copy(dense.to(device, torch.bfloat16), example_inputs=inputs)
    rows = [row for row in astra_fx.report(packed).rows if row.kernel == "cuSPARSELt"]
    assert len(rows) == layer_count
    assert all(row.speedup > 0 for row in rows)
    with torch.no_grad():
        assert_close(utils.compute_output(copy.deepcopy(packed), inputs), utils.compute_output(dense, inputs))
    if name == "gpt2":
        packed.save_pretrained(tmp_path)
        assert utils.has_same_state(type(dense).from_pretrained(tmp_path).to(device), dense)


def test_unsupported_layers_stay_dense_with_the_reason(device):
    model = create_layers(device, torch.float32, shapes=[(12, 64), (64, 64)])
    assert "needs float16 or bfloat16" in str(astra_fx.report(accelerate_copy(model)))
    packed = accelerate_copy(model.half())
    assert "multiples of 16" in get_row(packed).notes[-1]
    assert get_row(packed, "1.weight").kernel == "cuSPARSELt"
    layer = nn.Linear(64, 64).to(device, torch.float16).requires_grad_(False)
    layer.weight.view(-1, 8)[:, 4:] = 0
    assert "need 2:4" in get_row(accelerate_copy(layer, pattern="4:8"), "weight").notes[-1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("quantized_dtype", [torch.int8, FLOAT8], ids=str)
def test_quantized_model_runs_in_8_bits_where_its_sizes_allow(device, dtype, quantized_dtype):
    dense = create_layers(device, dtype, quantized_dtype, [(128, 48), (48, 64)])
    assert get_row(accelerate_copy(dense), "1.weight").kernel == (None if dtype == torch.float32 else "cuSPARSELt")
    dense = create_layers(device, dtype, quantized_dtype)
    packed = accelerate_copy(dense)
    assert get_row(packed).kernel.endswith("float8" if quantized_dtype == FLOAT8 else "int8")
    assert utils.has_same_state(packed, dense)
    for x in (torch.randn(40, 128), torch.randn(1, 128).exp(), -torch.rand(3, 128) * 1e3):
        assert_close(packed(x.to(device, dtype)), dense(x.to(device, dtype)))


@pytest.mark.parametrize("quantized_dtype", [torch.int8, FLOAT8], ids=str)
def test_largest_sums_do_not_overflow_in_float16(device, quantized_dtype):
    skip_without_float8(device, quantized_dtype)
    layer = nn.Linear(1024, 64, bias=False).to(device, torch.float16).requires_grad_(False)
    layer.weight.copy_(torch.tensor([1.0, 1.0, 0.0, 0.0]).repeat(256))
    x = layer.weight.new_ones(16, 1024)
    astra_fx.quantize(layer, [x], dtype=quantized_dtype)
    packed = accelerate_copy(layer)
    assert get_row(packed, "weight").kernel.endswith("8")
    assert_close(packed(x), x.new_full((16, 64), 512), 0.02)


def test_float8_option_rounds_and_keeps_the_state_dict_exact(device):
    skip_without_float8(device)
    dense = create_layers(device, torch.bfloat16)
    dense[0].weight[3] = 0
    packed, x = accelerate_copy(dense, float8=True), torch.randn(2, 16, 128).to(dense[0].weight)
    reloaded = accelerate_copy(create_layers(device, torch.bfloat16), float8=True)
    reloaded.load_state_dict(dense.state_dict())
    for model in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)), reloaded):
        assert get_row(model).kernel.endswith("float8")
        assert utils.has_same_state(model, dense)
        assert model[0].weight.detach().equal(dense[0].weight)
        assert_close(model(x), dense(x))
        assert not model(x).equal(dense(x))
        assert model(x)[0, 0, 3] == dense[0].bias[3]


@pytest.mark.parametrize("quantized_dtype", [torch.int8, FLOAT8], ids=str)
def test_float8_option_rounds_a_quantized_weight_only_if_it_is_in_int8(device, quantized_dtype):
    skip_without_float8(device)
    packed = accelerate_copy(create_layers(device, torch.bfloat16, quantized_dtype), float8=True)
    assert get_row(packed).kernel.endswith("float8")
    assert (packed[0].weight.host_matrix is None) == (quantized_dtype == FLOAT8)


def test_float8_option_without_the_hardware_raises():
    with pytest.raises(ValueError, match=r"compute capability 8\.9 .* on cpu"):
        astra_fx.accelerate(create_layers("cpu", torch.bfloat16), float8=True)


@pytest.mark.parametrize(("few_token_speedup", "kernel"), [(0.4, None), (1.3, "cuSPARSELt")])
def test_layer_without_example_must_win_at_few_and_many_tokens(device, few_token_speedup, kernel, monkeypatch):
    speedups = {16: [few_token_speedup], 2048: [1.6]}
    monkeypatch.setattr(autotune, "measure_speedups", lambda *arguments: speedups[arguments[-1].shape[0]])
    row = get_row(astra_fx.accelerate(create_layers(device, torch.float16)))
    assert (row.kernel, row.speedup) == (kernel, few_token_speedup)


@pytest.mark.parametrize(("force", "kernel"), [(False, "cuSPARSELt"), (True, "cuSPARSELt int8")])
def test_quantized_layer_uses_the_half_kernel_if_that_is_faster_unless_forced(device, force, kernel, monkeypatch):
    def measure_speedups(modules, kernels, *_):
        return [0.5 if candidate.is_quantized else 1.5 for candidate in kernels]

    monkeypatch.setattr(autotune, "measure_speedups", measure_speedups)
    model = create_layers(device, torch.float16, torch.int8)
    assert get_row(astra_fx.accelerate(model, (model[0].weight,), force=force)).kernel == kernel


@pytest.mark.gpu
@pytest.mark.parametrize("quantized_dtype", QUANTIZED_DTYPES, ids=str)
def test_timed_schedule_is_correct_at_every_token_count(quantized_dtype):
    dense = create_layers("cuda", torch.bfloat16, quantized_dtype, [(1024, 4096)])
    packed = accelerate_copy(dense)
    assert "dropped" not in str(astra_fx.report(packed))
    assert utils.has_same_state(packed, dense)
    for token_count in (1, *tuning.TOKEN_COUNTS, 3001):
        x = torch.randn(token_count, 1024).to(dense[0].weight)
        assert_close(packed(x), dense(x))


@pytest.mark.gpu
@pytest.mark.parametrize("quantized_dtype", QUANTIZED_DTYPES, ids=str)
@pytest.mark.parametrize("device_index", [0, -1])
def test_cuda_graphs_streams_and_devices(quantized_dtype, device_index):
    device = torch.device("cuda", range(torch.cuda.device_count())[device_index])
    dense = create_layers(device, torch.bfloat16, quantized_dtype, [(128, 128), (128, 128)])
    packed, x = accelerate_copy(dense), torch.randn(200, 128).to(dense[0].weight)
    assert_close(packed(x[:2]), dense(x[:2]), 0.1)  # The capture then meets a token count that has no plan.
    with torch.cuda.device(device), torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        y = packed(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(y, dense(x), 0.1)
    torch.cuda.synchronize(device)
    outputs = []
    for stream in [torch.cuda.Stream(device) for _ in range(4)]:
        with torch.cuda.stream(stream):
            outputs.append(packed(x))
    torch.cuda.synchronize(device)
    for y in outputs:
        assert_close(y, dense(x), 0.1)
