"""What `fuse_graph` fuses, and that it changes no result."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astra_fx
from astra_fx.inference.fusion.pipeline import fuse_graph
from tests import models, utils
from tests.inference.fusion.harness import (
    RecordingBackend,
    create_mlps,
    describe_programs,
    list_operators,
    requires_cpu_kernels,
)

pytestmark = requires_cpu_kernels


@torch.library.custom_op("astra_fx_test::gelu", mutates_args=())
def apply_custom_gelu(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(0.5 * x)


@torch.library.custom_op("astra_fx_test::increment", mutates_args=("x",))
def increment_in_place(x: torch.Tensor) -> None:
    x += 1


apply_custom_gelu.register_fake(torch.empty_like)


def split_heads(x):
    return x.view(2, 16, 4, 8).transpose(1, 2)


def read_output_twice(layers, x):
    y = layers[0](x)
    return y.relu() + y


def mutate_residual(layers, x):
    stream = layers[0](x).tanh()
    alias = stream[:]
    stream += layers[2](stream)
    return alias


def mutate_input_before_activation(layers, x):
    y = layers[0](x)
    x.zero_()
    return y.relu()


def activate_before_residual(layers, x):
    stream = layers[0](x).tanh()
    return F.silu(layers[2](stream)) + stream


def broadcast_operands(layers, x):
    return (
        layers[0](x) * layers[2].bias + layers[0](x + 1),
        layers[0](x) + x[:, :1],
        layers[0](x).add(x.repeat(1, 2), alpha=2),
        layers[0](x) * layers[2].bias[:, None],
        (layers[0](x) * 0.5 + 3) * layers[0](x),
    )


def mutate_between_siblings(layers, x):
    outputs = [layers[0](x)]
    x += 1
    outputs.append(layers[0](x))
    increment_in_place(x)
    return [*outputs, layers[0](x)]


def update_batch_norm_between_siblings(layers, x):
    statistics, first = x[0], layers[0](x)
    F.batch_norm(first[:, :16], statistics, torch.ones(16), training=True)
    return first, layers[0](x), F.batch_norm(layers[0](x), None, None, training=True)


def drop_out_and_promote(layers, x):
    return (
        F.dropout(layers[0](x), 1.0, True),
        layers[0](x) + x.repeat(1, 2).double(),
        F.gelu(layers[0](x), approximate="tanh"),
    )


def call_custom_gelu(layers, x):
    return apply_custom_gelu(layers[0](x))


def mutate_mask_between_attention_calls(layers, x):
    query, key, mask = split_heads(layers[0](x)), split_heads(layers[0](x + 1)), torch.ones(16, 16, dtype=torch.bool)
    first = F.scaled_dot_product_attention(query, key, key, mask)
    mask[:, 10:] = False
    return first + F.scaled_dot_product_attention(query, key, key, mask)


def chain_attention(layers, x):
    query, key = split_heads(layers[0](x)), split_heads(layers[0](x + 1))
    return F.scaled_dot_product_attention(query, key, F.scaled_dot_product_attention(key, query, query))


def mask_whole_rows(layers, x):
    query, mask = split_heads(layers[0](x)), torch.ones(16, 16, dtype=torch.bool).tril(-3)
    tiled = query[:, None, :2].expand(2, 2, 2, 16, 8).flatten(1, 2)  # Not the order in which grouped heads repeat.
    return F.scaled_dot_product_attention(query, tiled, tiled, mask), F.scaled_dot_product_attention(
        query, query, query, mask[:, :1]
    )


def return_copies(layers, x):
    y, previous = layers[0](x), x.clone()
    x.mul_(2)
    return y, y.clone(), previous, y.t().contiguous().t()


@pytest.mark.parametrize(
    "function",
    [
        read_output_twice,
        mutate_residual,
        mutate_input_before_activation,
        activate_before_residual,
        broadcast_operands,
        mutate_between_siblings,
        update_batch_norm_between_siblings,
        drop_out_and_promote,
        call_custom_gelu,
        mutate_mask_between_attention_calls,
        chain_attention,
        mask_whole_rows,
        return_copies,
    ],
)
@torch.no_grad()
def test_fusion_preserves_results_strides_and_mutations(function):
    (dense, packed, x), backend = create_mlps(), RecordingBackend()
    actual_input, expected_input = x.clone(), x.clone()
    actual, expected = backend.compile(function)(packed, actual_input), function(dense, expected_input)
    torch.testing.assert_close((actual, actual_input), (expected, expected_input), check_stride=True)
    assert describe_programs(backend.graphs[0])
    if function is return_copies:
        assert len({output.data_ptr() for output in (*actual, actual_input)}) == 5


def write_through_ravel(y):
    y.ravel()[::2] = 0
    return y


def write_through_contiguous(y):
    y.contiguous().add_(1)
    return y


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda y: y.relu().view(len(y), -1), id="view"),
        pytest.param(lambda y: torch.view_as_real(torch.view_as_complex(y.view(2, 6, 4, 2, 2)) * 1j), id="complex"),
        pytest.param(lambda y: y.relu()[1].as_strided((3, 5), (7, 2)) + 1, id="as_strided"),
        pytest.param(lambda y: y.view(torch.int64).view(torch.float32) + 1, id="view_dtype"),
        pytest.param(lambda y: (y[:, 1:3], y.relu().chunk(2, 1)[1]), id="slices"),
        write_through_ravel,
        write_through_contiguous,
    ],
)
@torch.no_grad()
def test_convolution_output_has_its_eager_layout_where_that_is_observable(function):
    dense, x = utils.prune_by_magnitude_(nn.Conv2d(8, 6, 3), "weight"), torch.randn(2, 8, 6, 6)
    packed = astra_fx.accelerate(copy.deepcopy(dense), force=True)
    actual = RecordingBackend().compile(lambda x: function(packed(x)))(x)
    torch.testing.assert_close(actual, function(dense(x)), check_stride=True)


@torch.no_grad()
def test_repeated_heads_are_recognized_when_keys_and_values_have_distinct_length_symbols():
    def attend(layers, x, key, value):
        key, value = (item[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for item in (key, value))
        return F.scaled_dot_product_attention(split_heads(layers[0](x)), key, value)

    (dense, packed, x), backend = create_mlps(), RecordingBackend()
    key, value = torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    for item in (key, value):
        torch._dynamo.mark_dynamic(item, 2)
    torch.testing.assert_close(backend.compile(attend)(packed, x, key, value), attend(dense, x, key, value))
    assert "expand" not in list_operators(backend.graphs[0])


def compute_layer_norm(x, weight):
    centered = x - x.mean(-1, keepdim=True)
    return weight * (centered / (centered.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt()) + weight


@pytest.mark.parametrize(
    ("function", "expected_programs"),
    [
        (compute_layer_norm, [[1, "norm", 1]]),
        (lambda x, weight: F.rms_norm(x, (32,), weight), [[1, "norm", 1]]),
        (lambda x, _: x * (x.pow(2).mean(0, keepdim=True) + 1e-3).rsqrt(), [[1], [1]]),
        (lambda x, _: 0.5 * x * (1 + (x * math.sqrt(2 / math.pi) * (1 + 0.044715 * x * x)).tanh()), [[1, 1]]),
        (lambda x, _: 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.04 * x**3)).tanh()), [[1], [1]]),
        (lambda x, weight: F.dropout(x.view(4, 8, 32), 0.5, False).reshape(32, 32) * weight, [[1, 1]]),
    ],
    ids=["layer_norm", "rms_norm", "norm_of_columns", "gelu", "other_cubic", "layer_scale"],
)
@torch.no_grad()
def test_formulas_are_recognized_exactly(function, expected_programs):
    (dense, packed, x), backend = create_mlps(), RecordingBackend()
    actual = backend.compile(lambda x: packed[2](function(packed[0](x), packed[2].bias)))(x)
    torch.testing.assert_close(actual, dense[2](function(dense[0](x), dense[2].bias)))
    assert describe_programs(backend.graphs[0]) == expected_programs


@pytest.mark.parametrize(("name", "expected_counts"), [("bert", (10, 2, 5)), ("resnet", (13, 0, 0))])
@torch.no_grad()
def test_exported_program_is_fused_and_keeps_its_signature(name, expected_counts):
    model, inputs = models.create_quantized_model(name)
    program = torch.export.export(astra_fx.accelerate(model, force=True), (), inputs).run_decompositions({})
    fuse_graph(program.graph_module)
    program.validate()
    operators = list_operators(program.graph)
    assert tuple(map(operators.count, ("packed_matmul", "multi_head_attention", "norm"))) == expected_counts
    assert not {"gelu", "relu", "layer_norm", "_native_batch_norm_legit_no_training"} & set(operators)
    assert (
        utils.compute_relative_error(
            utils.compute_output(program.module(), inputs), utils.compute_output(model, inputs)
        )
        < 0.02
    )


def test_graph_with_mutation_is_rejected():
    program = torch.export.export(nn.Sequential(nn.Tanh(), nn.ReLU(inplace=True), nn.Tanh()), (torch.ones(2),))
    with pytest.raises(ValueError, match=r"node relu_ calls aten\.relu_"):
        fuse_graph(program.graph_module)
