"""The native kernels against torch's operators, on every instruction set and between guard pages."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from astra_fx.kernels.cpu import jit, packing
from astra_fx.kernels.cpu.packing_format import PackingFormat, compute_max_packed_bytes, compute_weight_layout
from astra_fx.kernels.cpu.program import Instruction, Program
from astra_fx.kernels.cpu.stages import AttentionStage, MatmulStage, NormStage
from astra_fx.kernels.cpu.structs import ACTIVATIONS
from astra_fx.kernels.problem import ConvGeometry, MatmulSpec
from tests import utils


def list_formats(dtype, isa):
    return PackingFormat.list_sparse(dtype, isa) + [PackingFormat.create_dense(dtype, isa)] * (dtype == "int8")


def apply_pattern(matrix, packing_format):
    """Keep random positions of each window."""
    windows = torch.rand(len(matrix), math.ceil(matrix.shape[1] / packing_format.window), packing_format.window)
    return matrix * (windows.argsort(2) < packing_format.kept).flatten(1)[:, : matrix.shape[1]]


def pack_unscaled(matrix, packing_format):
    return packing.pack_matrix(matrix, packing_format, torch.ones(len(matrix)), torch.ones(matrix.shape[1]))


def create_matmul_stage(packing_format, matrices, geometry=None, activations=None):
    spec = MatmulSpec(f"cpu:{packing_format.name}", matrices[0].shape[1], tuple(map(len, matrices)), "", geometry)
    return MatmulStage(spec, activations or ("",) * len(matrices))


def run_stage(guarded, stage, operands, output_count=1):
    numbers = itertools.count()
    instruction = Instruction(stage, tuple(None if operand is None else next(numbers) for operand in operands))
    program = Program((instruction,), tuple(itertools.islice(numbers, output_count)))
    return guarded.run(program, [operand for operand in operands if operand is not None])


def compute_product(guarded, packing_format, x, matrix, geometry=None):
    operands = [x, None, pack_unscaled(matrix, packing_format), None, None, None, None]
    return run_stage(guarded, create_matmul_stage(packing_format, [matrix], geometry), operands)[0]


def test_int8_linear_is_exact_for_any_weights(isa, guarded, set_thread_count):
    choose = random.Random(0).choice
    for packing_format, case in itertools.product(list_formats("int8", isa), range(8)):
        set_thread_count(choose([1, 2, 3]))
        out_features, in_features = choose([1, 7, 16, 50, 200]), choose([2, 16, 45, 208])
        matrix = torch.randint(-127, 128, (out_features, in_features)).float()
        x = torch.randint(-100, 155, (choose([1, 3, 7, 27, 64, 150]), in_features)).float()
        if case < 3:  # Pairs of these products overflow 16 bits.
            matrix, x = [matrix.sign(), torch.ones_like(matrix), -torch.ones_like(matrix)][case] * 127, x * 0 + 154
        x[:, :2] = torch.tensor([-100, 154])  # Each token then has a scale of 1.
        matrix = apply_pattern(matrix, packing_format)
        assert compute_product(guarded, packing_format, x, matrix).equal((x.long() @ matrix.long().T).float())


def create_convolution(choose, channel_count):
    geometry = ConvGeometry(
        (choose([1, 2, 3]), choose([1, 1, 3, 5])),
        (choose([1, 2]), choose([1, 3])),
        choose([(0, 0, 0, 0), (0, 0, 0, 0), (1, 1, 1, 1), (0, 0, 2, 1), (3, 0, 1, 2)]),
        (choose([1, 2]), choose([1, 2])),
    )
    return geometry, (choose([5, 40]), math.prod(geometry.kernel_size) * channel_count)


def convolve_dense(x, matrix, geometry):
    top, left, bottom, right = geometry.padding
    weight = matrix.view(len(matrix), *geometry.kernel_size, -1).movedim(-1, 1).double()
    return F.conv2d(F.pad(x.double(), (left, right, top, bottom)), weight, None, geometry.stride, 0, geometry.dilation)


def test_int8_convolution_is_exact(isa, guarded, set_thread_count):
    choose = random.Random(0).choice
    for _ in range(40):
        set_thread_count(choose([1, 2]))
        packing_format, channel_count = choose(list_formats("int8", isa)), choose([3, 16, 40, 150])
        geometry, shape = create_convolution(choose, channel_count)
        matrix = apply_pattern(torch.randint(-127, 128, shape).float(), packing_format)
        x = torch.randint(-54, 200, (2, channel_count, 11, 13)).float().contiguous(memory_format=torch.channels_last)
        x[:, 0], x[:, 1] = -54, 200
        x[1] *= 8  # Each image has its own range.
        assert compute_product(guarded, packing_format, x, matrix, geometry).equal(
            convolve_dense(x, matrix, geometry).float()
        )


def test_float_formats_match_the_dense_product(isa, guarded, set_thread_count):
    if isa.has_vnni and not isa.has_bfloat16:
        pytest.skip("its float code is that of the instruction set without VNNI")
    choose = random.Random(0).choice
    for dtype in ["bfloat16"] if isa.has_bfloat16 else ["float32", "narrow"]:
        for packing_format, is_convolution in itertools.product(list_formats(dtype, isa), [False, False, True]):
            set_thread_count(choose([1, 2, 3]))
            in_features = choose([4, 48, 52, 208])
            geometry, shape = (
                create_convolution(choose, in_features) if is_convolution else (None, (choose([1, 50]), in_features))
            )
            matrix = apply_pattern(torch.randn(shape), packing_format)
            x = (
                torch.randn(2, 11, 13, in_features).movedim(-1, 1)
                if geometry
                else torch.randn(choose([1, 7, 70]), in_features)
            )
            matrix = matrix if dtype == "float32" else matrix.bfloat16().float()
            x = x.bfloat16().float() if dtype == "bfloat16" else x
            expected = convolve_dense(x, matrix, geometry) if geometry else x.double() @ matrix.double().T
            torch.testing.assert_close(
                compute_product(guarded, packing_format, x, matrix, geometry), expected.float(), atol=2e-4, rtol=1e-5
            )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_epilogues_siblings_and_rotation_match_the_reference(isa, guarded, dtype):
    choose = random.Random(0).choice
    for format_dtype, block_size in itertools.product(
        ["int8", "bfloat16" if isa.has_bfloat16 else "float32"], [0, 16, 48, 64]
    ):
        if format_dtype == "float32" and isa.has_vnni:
            continue
        packing_format = list_formats(format_dtype, isa)[-1]
        matrices = [
            apply_pattern(torch.randint(-60, 60, (rows, 192)).float(), packing_format) for rows in (21, 64, 5, 100, 47)
        ]
        x = torch.randn(choose([1, 5, 13, 150]), 192).to(dtype)
        operands = [x, torch.randn(192 // block_size, block_size, block_size) / block_size**0.5 if block_size else None]
        for matrix in matrices:
            rows = len(matrix)
            operands += [pack_unscaled(matrix, packing_format), torch.rand(rows) / 200]
            operands += [
                choose([None, torch.randn(shape).to(dtype)]) for shape in [(rows,), (len(x), rows), (len(x), rows)]
            ]
        stage = create_matmul_stage(packing_format, matrices, activations=ACTIVATIONS)
        tolerance = 2e-6 if (format_dtype, dtype) == ("float32", torch.float32) else 0.03
        for y, expected in zip(run_stage(guarded, stage, operands, 5), stage.run_reference(operands), strict=True):
            assert utils.compute_relative_error(y, expected) < tolerance


def test_int8_activations_are_accurate_to_2e_4(isa, guarded):
    packing_format, x = list_formats("int8", isa)[-1], torch.zeros(1, 4)
    matrices, bias = [torch.zeros(4000, 4)] * len(ACTIVATIONS), torch.linspace(-8, 8, 4000)
    operands = [x, None, *[pack_unscaled(matrices[0], packing_format), None, bias, None, None] * len(ACTIVATIONS)]
    stage = create_matmul_stage(packing_format, matrices, activations=ACTIVATIONS)
    torch.testing.assert_close(run_stage(guarded, stage, operands, 5), stage.run_reference(operands), atol=2e-4, rtol=0)


def test_packing_round_trips_between_guard_pages(isa, guarded):
    host_isa, choose = packing.require_host_isa(), random.Random(0).choice
    for dtype, is_at_end in itertools.product(["int8", "bfloat16", "float32", "narrow"], [True, False]):
        for packing_format in list_formats(dtype, isa):
            shape, value_dtype = (choose([1, 33, 64]), choose([3, 16, 70, 128])), packing._VALUE_DTYPES[dtype]
            matrix = apply_pattern(torch.randint(-127, 128, shape), packing_format).to(value_dtype)
            sources = [
                guarded.copy(tensor, is_at_end) for tensor in (matrix, torch.rand(shape[0]), torch.rand(shape[1]))
            ]
            data = guarded.allocate(compute_max_packed_bytes(packing_format.info, *shape), is_at_end)
            info, (source, *scales) = (
                jit.get_format_info_address(packing_format, with_microkernel=False),
                map(torch.Tensor.data_ptr, sources),
            )
            byte_count = jit.load_function("packing", host_isa, "pack_weight", 7)(
                info, source, *shape, *scales, data.data_ptr()
            )
            buffers = data[:byte_count], torch.arange(shape[0]).flip(0), torch.zeros_like(matrix)
            data, indices, result = (guarded.copy(tensor, is_at_end) for tensor in buffers)
            unpack_rows = jit.load_function("packing", host_isa, "unpack_rows", 7)
            unpack_rows(info, data.data_ptr(), *shape, indices.data_ptr(), shape[0], result.data_ptr())
            assert result.equal(matrix.flip(0))


def test_typical_weights_need_few_corrections():
    packing_format = PackingFormat.parse("int8_4_8_avx2")
    matrix = apply_pattern(torch.randn(256, 768), packing_format)
    data = pack_unscaled((127 * matrix / matrix.abs().amax(1, keepdim=True)).round(), packing_format)
    assert 1 < data.nbytes / compute_weight_layout(packing_format.info, 256, 768).corrections < 1.05


def test_packing_refuses_a_matrix_that_breaks_the_format():
    with pytest.raises(ValueError, match="at most 4 nonzeros per 8"):
        pack_unscaled(torch.ones(4, 8), PackingFormat.parse("int8_4_8_avx2"))


def test_attention_matches_torch(isa, guarded, set_thread_count):
    choose, int16_errors = random.Random(0).choice, []
    for _ in range(40):
        set_thread_count(choose([1, 2]))
        query_count, key_count, head_size = choose([1, 2, 25, 70]), choose([1, 17, 64, 130]), choose([3, 40, 64, 80])
        query = torch.randn(2, query_count, 4 * head_size) * choose([1, 3, 1000])
        key, value = torch.randn(2, 2, choose([2, 4]), key_count, head_size)
        lengths = torch.randint(key_count // 2 + 2, (2, 1, choose([1, query_count]), 1))
        masks = [
            torch.randn(2, 1, 1, key_count).relu(),
            torch.arange(key_count) < lengths,
            torch.ones(query_count, key_count).tril(),
        ]
        bias = choose([None, None, torch.randn(4, query_count, key_count), *(mask.log() for mask in masks)])
        options = head_size, choose([head_size**-0.5, 0.1]), bias is None and choose([True, False])
        operands = [query, key, value, bias]
        [expected] = AttentionStage(*options).run_reference(
            [operand if operand is None else operand.double() for operand in operands]
        )
        [exact], [rounded] = (run_stage(guarded, AttentionStage(*options, flag), operands) for flag in (False, True))
        torch.testing.assert_close(exact, expected.float(), atol=1e-5 * float(query.std()) + 1e-5, rtol=1e-4)
        torch.testing.assert_close(rounded, exact, atol=0.01, rtol=0)
        int16_errors.append(float((rounded - exact).abs().max()))
    assert max(int16_errors) > 1e-4  # The int16 path ran.


def test_norms_match_torch(isa, guarded, set_thread_count):
    choose = random.Random(0).choice
    for feature_count, subtracts_mean in itertools.product([1, 7, 48, 100, 384], [True, False]):
        set_thread_count(choose([1, 2]))
        x = torch.randn(choose([1, 9, 100]), feature_count) + 30
        operands = [x, *(choose([None, torch.randn(feature_count)]) for _ in range(2))]
        stage = NormStage(1e-5, subtracts_mean)
        torch.testing.assert_close(
            run_stage(guarded, stage, operands), stage.run_reference(operands), atol=1e-4, rtol=1e-4
        )
