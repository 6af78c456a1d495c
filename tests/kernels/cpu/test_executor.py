import pytest
import torch

from astra_fx.kernels.cpu import isa, jit, packing
from astra_fx.kernels.cpu.executor import run_cpu_program
from astra_fx.kernels.cpu.packing_format import PackingFormat
from astra_fx.kernels.cpu.program import Instruction, Program
from astra_fx.kernels.cpu.stages import AttentionStage, MatmulStage, NormStage
from astra_fx.kernels.problem import MatmulSpec

pytestmark = pytest.mark.skipif(not isa.get_host_isa(), reason="the kernel cannot serve this CPU")


def create_block():
    """Return a transformer block with a gated MLP, and its inputs."""
    packing_format = PackingFormat.create_dense("int8", isa.get_host_isa())
    sizes = [(32, 32)] * 4 + [(80, 32), (80, 32), (32, 80)]
    weights = [
        packing.pack_matrix(
            torch.randint(-127, 128, size), packing_format, torch.rand(size[0]) / 300, torch.ones(size[1])
        )
        for size in sizes
    ]

    def create_matmul(x, weight_numbers, activation="", gate=None, residual=None):
        out_features = tuple(sizes[number - 1][0] for number in weight_numbers)
        spec = MatmulSpec(f"cpu:{packing_format.name}", sizes[weight_numbers[0] - 1][1], out_features)
        operands = [operand for number in weight_numbers for operand in (number, None, None, gate, residual)]
        return Instruction(MatmulStage(spec, (activation,) * len(weight_numbers)), (x, None, *operands))

    instructions = (
        create_matmul(0, [1, 2, 3]),
        Instruction(AttentionStage(16, 0.25, True, True), (8, 9, 10, None)),
        create_matmul(11, [4], residual=0),
        Instruction(NormStage(1e-5), (12, None, None)),
        create_matmul(13, [5], "silu"),
        create_matmul(13, [6], gate=14),
        create_matmul(15, [7], residual=12),
    )
    return Program(instructions, (16, 9)), [torch.randn(3, 20, 32), *weights]


def run_reference(program, inputs):
    return program.evaluate_outputs(inputs, lambda stage, operands: stage.run_reference(operands))


def test_program_matches_its_reference_between_guard_pages(guarded):
    program, inputs = create_block()
    outputs = guarded.run(program, inputs)
    torch.testing.assert_close(outputs, run_reference(program, inputs), atol=0.1, rtol=0)
    inputs[0] = inputs[0].mT.contiguous().mT
    torch.testing.assert_close(run_cpu_program(inputs, program.to_json()), outputs, atol=0, rtol=0)
    torch.library.opcheck(run_cpu_program, (inputs, program.to_json()), test_utils=("test_schema", "test_faketensor"))


def test_non_finite_input_gives_the_reference_result():
    program, inputs = create_block()
    inputs[0][1, 5, 3] = torch.inf
    torch.testing.assert_close(
        run_cpu_program(inputs, program.to_json()), run_reference(program, inputs), equal_nan=True
    )


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[..., :16], "x: expected shape"),
        (0, lambda x: x.double(), "x: expected shape"),
        (1, lambda weight: weight[:64], "weight: expected .* bytes"),
        (1, lambda weight: weight.view(torch.int8), "weight: expected shape"),
    ],
    ids=["features", "dtype", "weight size", "weight dtype"],
)
def test_mismatched_operand_never_reaches_native_code(index, change, message):
    program, inputs = create_block()
    inputs[index] = change(inputs[index])
    with pytest.raises(RuntimeError, match=message):
        run_cpu_program(inputs, program.to_json())


def test_object_cache_survives_damage_and_an_unwritable_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ASTRA_FX_CACHE_DIR", str(tmp_path))
    assert [jit.get_cached_object("unit", code.encode) for code in ("first", "second")] == [b"first", b"first"]
    [path] = tmp_path.rglob("unit.o")
    path.write_bytes(path.read_bytes()[:-1])
    assert jit.get_cached_object("unit", "third".encode) == b"third"
    monkeypatch.setenv("ASTRA_FX_CACHE_DIR", str(path))
    assert jit.get_cached_object("unit", "fourth".encode) == b"fourth"


@pytest.mark.parametrize("unit", ["gemm_1", "attention", "microkernel_int8_4_16"])
@pytest.mark.parametrize("name", isa.INSTRUCTION_SETS)
def test_units_compile_for_every_instruction_set_without_an_allocator(name, unit):
    object_code = jit.get_object_code(unit, isa.INSTRUCTION_SETS[name])
    assert f"{unit}_{name}".encode() in object_code
    assert b"alloc" not in object_code
