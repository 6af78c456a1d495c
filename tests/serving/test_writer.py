import copy
import json
import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import astra_fx
from astra_fx.model.plan import get_plan, group_by_pool
from astra_fx.sparsity.scopes import compute_support
from tests import models, utils


def prune_with_traced_plan(model, inputs, pattern="2:4"):
    """Return the model after magnitude pruning, with the plan from its traced graph."""
    astra_fx.sparsify(model, pattern, example_inputs=inputs)
    for pool in group_by_pool(get_plan(model)):
        weights = [model.get_parameter(name).data for name in pool]
        for weight, mask in zip(weights, compute_support(list(pool.values()), [w.abs() for w in weights]), strict=True):
            weight.mul_(mask)
    return astra_fx.finalize(model)


def run_onnx(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(
        None, {graph_input.name: x.numpy() for graph_input, x in zip(session.get_inputs(), inputs, strict=True)}
    )[0]


@pytest.mark.parametrize("shape", [(5, 128), (2, 5, 128)])
def test_verify_checks_large_linears_along_reduction_axis(tmp_path, shape):
    x = torch.randn(shape)
    model = prune_with_traced_plan(models.create_mlp(128, 128), x)
    path = astra_fx.export_onnx(model, (x,), tmp_path / "new directory" / "model.onnx")
    np.testing.assert_allclose(run_onnx(path, x), model(x).detach(), atol=1e-5)
    assert len(astra_fx.verify(path).sparse) == 2
    assert [file.name for file in path.parent.iterdir()] == ["model.onnx"]

    proto = onnx.load(path)
    square = next(tensor for tensor in proto.graph.initializer if list(tensor.dims) == [128, 128])
    array = numpy_helper.to_array(square)
    assert not np.signbit(array[array == 0]).any()
    square.CopyFrom(numpy_helper.from_array(array.T.copy(), square.name))
    onnx.save(proto, path)
    assert square.name in str(astra_fx.verify(path))
    assert not astra_fx.verify(path)
    assert not astra_fx.verify(path, "2:4")


def test_export_preserves_zeros_through_batch_norm_folding(tmp_path):
    model, x = models.create_convnet(), torch.randn(4, 3, 8, 8)
    model(x)
    model[4].weight.data.normal_()
    path = astra_fx.export_onnx(prune_with_traced_plan(model, x), x, tmp_path / "model.onnx")
    assert model.training
    assert len(astra_fx.verify(path).sparse) == 2
    np.testing.assert_allclose(run_onnx(path, x), model.eval()(x).detach(), atol=1e-5)
    [folded] = [numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer if list(t.dims) == [64, 16, 3, 3]]
    assert utils.is_2_4(torch.tensor(folded))
    assert not np.signbit(folded[folded == 0]).any()


@pytest.mark.parametrize(
    ("name", "count"), [("gpt2", 8), ("llama", 14), ("t5", 32), ("encoder", 8), ("bare", 2), ("moe", 12)]
)
def test_export_records_all_sparse_weights_of_architecture(tmp_path, name, count):
    model, inputs = models.create_model(name)
    assert (
        len(
            astra_fx.verify(
                astra_fx.export_onnx(prune_with_traced_plan(model, inputs), inputs, tmp_path / "m.onnx")
            ).sparse
        )
        == count
    )


@pytest.mark.parametrize(
    ("pattern", "dtype", "max_ratio"),
    [("2:4", torch.float32, 0.54), ("2:4", torch.float16, 0.575), ("90%/global", torch.float32, 0.15)],
)
def test_compact_export_is_smaller_with_equal_outputs(tmp_path, pattern, dtype, max_ratio):
    x = torch.randn(2, 3, 1024).to(dtype)
    model = prune_with_traced_plan(models.create_mlp(1024, 1024, 1).to(dtype), x, pattern)
    plain, compact = (astra_fx.export_onnx(model, x, tmp_path / f"{flag}.onnx", compact=flag) for flag in (False, True))
    onnx.checker.check_model(compact, full_check=True)
    assert compact.stat().st_size < max_ratio * plain.stat().st_size
    assert len(astra_fx.verify(compact).sparse) == 2
    np.testing.assert_array_equal(run_onnx(compact, x), run_onnx(plain, x))


def test_export_during_training_requires_sparsity_and_preserves_search(tmp_path):
    model, x = astra_fx.sparsify(models.create_mlp(), steps=50), models.create_batch()[0]
    reference_model, path = copy.deepcopy(model), tmp_path / "model.onnx"
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    models.train_mlp(model, optimizer, 20)
    path.write_text("an older export")
    with pytest.raises(ValueError, match=r"0\.weight is not 2:4"):
        astra_fx.export_onnx(model, x, path)
    assert path.read_text() == "an older export"
    models.train_mlp(model, optimizer, 26, start=20)
    astra_fx.export_onnx(model, x, path, dynamic_shapes=[{0: "batch"}], external_data=True)
    assert run_onnx(path, x[:3]).shape == (3, 4)
    assert astra_fx.verify(path)
    models.train_mlp(model, optimizer, 4, start=46)
    models.train_mlp(reference_model, torch.optim.Adam(reference_model.parameters(), 1e-2), 50)
    assert utils.has_same_state(model, reference_model)


def test_export_writes_nothing_when_outputs_differ(tmp_path):
    class ExportDependentLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.compiler.is_exporting()

    with pytest.raises(RuntimeError, match="output 0 is off"):
        astra_fx.export_onnx(
            utils.prune_by_magnitude_(ExportDependentLinear(8, 8), "weight"), torch.randn(2, 8), tmp_path / "model.onnx"
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("compact", [False, True])
def test_verify_of_corrupted_file_returns_result_or_names_file(tmp_path, compact):
    path, generator = tmp_path / "model.onnx", random.Random(0)
    model = utils.prune_by_magnitude_(models.create_mlp(hidden_features=80), "0.weight", "2.weight")
    original_bytes = astra_fx.export_onnx(model, models.create_batch()[0], path, compact=compact).read_bytes()
    rejected_count = 0
    for _ in range(400):
        proto = onnx.load_from_string(original_bytes)
        node, initializer = generator.choice(proto.graph.node), generator.choice(proto.graph.initializer)
        match generator.randrange(7):
            case 0:
                initializer.dims[:] = generator.choice([[10**9, 10**9], [-1, 4], [], [0, 0]])
            case 1:
                initializer.data_type = generator.randrange(30)
            case 2:
                node.op_type, node.input[:] = "Gather", generator.choice([[], node.output])
            case 3:
                node.op_type = generator.choice(["Conv", "MatMul", "Split", "Transpose"])
            case 4:
                record = json.loads(proto.metadata_props[-1].value)
                utils.corrupt_random_value(record, generator)
                proto.metadata_props[-1].value = json.dumps(record)[: generator.choice([None, None, 9])]
        corrupted = bytearray(proto.SerializeToString())
        if corrupted == original_bytes:
            corrupted[generator.randrange(len(corrupted))] = generator.randrange(256)
        path.write_bytes(corrupted[: generator.choice([None] * 9 + [generator.randrange(len(corrupted))])])
        try:
            astra_fx.verify(path)
        except ValueError as error:
            rejected_count += 1
            assert "model.onnx" in str(error)
    assert rejected_count > 50


def test_export_with_external_data_replaces_file_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for names in (["2.weight"], ["0.weight", "2.weight"]):
        astra_fx.export_onnx(
            utils.prune_by_magnitude_(models.create_mlp(), *names),
            models.create_batch()[:1],
            "model.onnx",
            external_data=True,
        )
    assert len(astra_fx.verify("model.onnx").sparse) == 2
