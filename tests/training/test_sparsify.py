"""`sparsify` with common model types, copies, dtype changes and torch.compile."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astra_fx
from astra_fx.runtime.search_registry import active_handles
from astra_fx.runtime.sparse_module import get_searches
from tests import models, utils


def create_adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-2)


def train_on_batch(model, x, steps=20):
    optimizer = create_adam(model)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_during_training_is_equal_and_independent(copy_model):
    model = astra_fx.sparsify(models.create_mlp(), steps=60)
    models.train_mlp(model, create_adam(model), 25)
    model_copy, snapshot = copy_model(model), copy.deepcopy(model)
    x = models.create_batch()[0]
    assert model_copy(x).equal(model(x))
    models.train_mlp(model, create_adam(model), 35)
    assert utils.has_same_state(model_copy, snapshot)
    assert model_copy[0].search.state.step_count == 25
    models.train_mlp(model_copy, create_adam(model_copy), 35)
    assert utils.has_same_state(model_copy, model)
    assert astra_fx.verify(model_copy)


def test_state_dict_loads_strictly_into_unmodified_model(tmp_path):
    model = astra_fx.sparsify(models.create_mlp(), steps=40)
    models.train_mlp(model, create_adam(model), 20)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    dense_model = models.create_mlp(seed=1)
    dense_model.load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True), strict=True)
    assert utils.has_same_state(dense_model, model)
    assert dense_model(models.create_batch()[0]).equal(model(models.create_batch()[0]))


def test_sparsify_steps_tied_weight_once():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    model[2].weight = model[0].weight
    astra_fx.sparsify(model, steps=20)
    models.train_mlp(model, create_adam(model), 20)
    assert [search.state.step_count for search in get_searches(model)] == [20]
    astra_fx.finalize(model)
    assert model[2].weight is model[0].weight
    assert utils.is_2_4(model[0].weight)


def test_sparsify_keeps_linear_subclass_and_traces_its_axis():
    class Transposed(nn.Linear):
        def forward(self, x):
            return x @ self.weight

    model = nn.Sequential(Transposed(16, 16), nn.Tanh(), nn.Linear(16, 4))
    train_on_batch(astra_fx.sparsify(model, steps=20), torch.randn(32, 16))
    assert type(model[0]) is Transposed
    assert utils.is_2_4(model[0].weight, axis=0)


@pytest.mark.parametrize("channels_last", ["never", "before", "after", "midway"])
def test_sparsify_prunes_convolutions_over_input_channels(channels_last):
    layers = {
        "stem": nn.Conv2d(3, 8, 3),
        "full": nn.Conv2d(8, 16, 3),
        "depthwise": nn.Conv2d(16, 16, 3, groups=16),
        "grouped": nn.Conv2d(16, 16, 3, groups=2),
        "transposed": nn.ConvTranspose2d(16, 8, 2),
        "pointwise": nn.Conv2d(8, 8, 1),
        "head": nn.Conv2d(8, 2, 1),
    }
    model, x = nn.Sequential(), torch.randn(2, 3, 10, 10)
    for name, layer in layers.items():
        model.add_module(name, layer)
    for stage, action in [
        ("before", lambda: astra_fx.sparsify(model, steps=20)),
        ("after", lambda: train_on_batch(model, x, 10)),
        ("midway", lambda: train_on_batch(model, x, 10)),
    ]:
        if stage == channels_last:
            model.to(memory_format=torch.channels_last)
        action()
    report = astra_fx.report(astra_fx.finalize(model))
    assert all(utils.is_2_4(layers[name].weight) for name in ("full", "grouped", "pointwise"))
    for name, reason in [("stem", "3 inputs"), ("depthwise", "depthwise"), ("transposed", "transposed")]:
        assert reason in report[f"{name}.weight"].skipped
        assert report[f"{name}.weight"].sparsity == 0


@pytest.mark.parametrize("dims", [1, 3])
def test_sparsify_supports_conv1d_and_conv3d(dims):
    layer_class = getattr(nn, f"Conv{dims}d")
    model = astra_fx.sparsify(nn.Sequential(layer_class(8, 8, 2), nn.Tanh(), layer_class(8, 1, 1)), steps=20)
    assert type(model[0]).__name__ == f"SparseConv{dims}d"
    assert isinstance(model[0], layer_class)
    train_on_batch(model, torch.randn(2, 8, *[4] * dims))
    assert utils.is_2_4(model[0].weight)


def test_report_distinguishes_incompatible_shape_from_missing_gpu_kernel():
    model = nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 64), nn.Linear(64, 64), nn.Linear(64, 10))
    unaligned_row, narrow_input_row, aligned_row, narrow_output_row = astra_fx.report(
        astra_fx.sparsify(model, include=["*", "3"])
    ).rows
    assert unaligned_row.pattern is None
    assert "cannot be 2:4" in unaligned_row.skipped
    assert all(
        row.pattern == "2:4" and "no GPU kernel" in row.notes[0] for row in (narrow_input_row, narrow_output_row)
    )
    assert aligned_row.pattern == "2:4"
    assert not aligned_row.notes


@pytest.mark.parametrize("value", [0.0, 0.5])
def test_sparsify_keeps_exactly_kappa_of_equal_magnitudes(value):
    model = nn.Linear(8, 8, bias=False)
    nn.init.constant_(model.weight, value)
    train_on_batch(astra_fx.sparsify(model, steps=40), torch.ones(4, 8), 40)
    assert ((model.weight != 0).view(-1, 4).sum(1) == 2).all()


def test_repeated_sparsify_steps_once():
    once, twice = astra_fx.sparsify(models.create_mlp(), steps=40), astra_fx.sparsify(models.create_mlp(), steps=40)
    astra_fx.sparsify(twice, steps=40)
    first, second = create_adam(once), create_adam(twice)
    models.train_mlp(once, first, 25)
    models.train_mlp(twice, second, 15)
    models.train_mlp(astra_fx.sparsify(twice, steps=40), second, 10, start=15)
    assert utils.has_same_state(once, twice)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_search_state_survives_dtype_change(dtype):
    model = astra_fx.sparsify(models.create_mlp(), steps=40)
    models.train_mlp(model, create_adam(model), 20)
    models.train_mlp(model.to(dtype), create_adam(model), 20)
    assert model[0].search.state.step_count == 40
    assert model[0].weight.dtype == dtype
    assert astra_fx.verify(model)


def test_search_state_moves_with_device():
    model = astra_fx.sparsify(models.create_mlp(), steps=40)
    models.train_mlp(model, create_adam(model), 20)
    search = model.to("meta")[0].search
    assert search.lam.is_meta
    assert all(tensor.is_meta for tensor in search.weights[0].state.values())


def test_deleted_model_is_freed_without_cycle_collector():
    models.train_mlp(warmup_model := astra_fx.sparsify(models.create_mlp(), steps=8), create_adam(warmup_model), 8)
    model = astra_fx.sparsify(models.create_mlp(), steps=40)
    optimizer = create_adam(model)
    models.train_mlp(model, optimizer, 1)
    gc.collect()  # Frees the traced graph.
    count = len(active_handles)
    references = [weakref.ref(value) for value in (model, model[0].weight, model[0].search)]
    gc.disable()
    try:
        models.train_mlp(model, optimizer, 20)
        del model, optimizer
        assert [reference() for reference in references] == [None] * 3
        assert len(active_handles) == count - 2
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"optimizer": create_adam(models.create_mlp())}, ValueError, "contains none of the selected weights"),
        ({"include": "nothing"}, ValueError, "'nothing' matches no module"),
        ({"exclude": ["0", "2"]}, ValueError, "no weight is selected"),
        ({"pattern": "2:5"}, ValueError, "not a multiple of 5"),
        ({"pattern": 0.5}, TypeError, "not a pattern"),
        ({"method": "magic"}, ValueError, "unknown method"),
        ({"method": "fixed"}, ValueError, "load its weights first"),
        ({"steps": 0}, ValueError, "steps: expected a positive .* got 0"),
        ({"step": 10}, TypeError, "unexpected keyword 'step'"),
        ({"freeze": 0.0}, ValueError, "warmup < freeze"),
        ({"freeze": 0.0, "warmup": 0.0}, ValueError, "warmup < freeze"),
        ({"pretrained": True, "method": "asp"}, ValueError, "requires method='astra'"),
        ({"warmup": 0.9}, ValueError, "warmup < freeze"),
    ],
)
def test_sparsify_rejects_invalid_arguments_without_modifying_model(arguments, error, message):
    model = models.create_mlp()
    with pytest.raises(error, match=message):
        astra_fx.sparsify(model, **arguments)
    assert b"astra" not in pickle.dumps(model)


def test_sparsify_rejects_weights_without_usable_values():
    nan_model, quantized_model = models.create_mlp(), models.create_mlp()
    nan_model[2].weight.data[0, 0] = torch.nan
    quantized_model[0].weight = nn.Parameter(torch.ones(32, 16, dtype=torch.int8), requires_grad=False)
    cases = [
        (nan_model, "2.weight holds a NaN"),
        (quantized_model, "quantized"),
        (models.create_mlp().to("meta"), "meta device"),
        (nn.LazyLinear(4), "not initialized"),
    ]
    for model, message in cases:
        with pytest.raises(ValueError, match=message):
            astra_fx.sparsify(model)


@pytest.mark.parametrize("architecture", ["sequential", "custom forward", "bare"])
def test_torch_compile_gives_same_plan_without_recompiling(architecture):
    def create_model_and_input():
        torch.manual_seed(0)
        model = {"sequential": models.create_mlp, "custom forward": Gated, "bare": models.BareLinear}[architecture]()
        return astra_fx.sparsify(model, steps=30), torch.randn(8, 32 if architecture == "bare" else 16)

    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    (eager, x), (model, _) = create_model_and_input(), create_model_and_input()
    compiled = torch.compile(model, fullgraph=True, backend=record_graph)
    for network in (eager, compiled):
        optimizer = create_adam(network)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=30)
        for step in range(30):
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                optimizer.zero_grad()
                network(x).square().mean().backward()
                optimizer.step()
                scheduler.step()
    assert graphs
    assert utils.has_same_state(eager, model)
    assert astra_fx.verify(compiled)
    assert astra_fx.report(compiled).to_dict() == astra_fx.report(eager).to_dict()
    assert astra_fx.finalize(compiled) is compiled
    assert compiled(x).equal(eager(x))


class Gated(nn.Module):
    """The head is not the last declared layer, so only the graph identifies it."""

    def __init__(self):
        super().__init__()
        self.out, self.gate, self.up = nn.Linear(32, 4), nn.Linear(16, 32), nn.Linear(16, 32)

    def forward(self, x):
        return self.out(F.silu(self.gate(x)) * self.up(x))


def test_sparsify_trains_under_inductor():
    model = torch.compile(astra_fx.sparsify(models.create_mlp(), steps=40), fullgraph=True)
    assert models.train_mlp(model, create_adam(model), 40) < 0.1
    assert astra_fx.verify(model)


@pytest.mark.parametrize("steps", [40, None])
def test_sparsify_with_data_starts_from_one_shot_solution(steps):
    pruned, model = (
        models.create_mlp(),
        astra_fx.sparsify(models.create_mlp(), data=[models.create_correlated_inputs()], steps=steps),
    )
    astra_fx.prune(pruned, [models.create_correlated_inputs()])
    assert utils.has_same_state(model, pruned)
    models.train_mlp(model, torch.optim.Adam(model.parameters(), 1e-2), steps or 200)
    assert astra_fx.verify(model)
    assert (model[2].weight == 0).equal(pruned[2].weight == 0) == (steps == 40)


@pytest.mark.parametrize("default", [{"spare": True}, {"warmup": 0.35}, {"alpha": None}])
def test_sparsify_treats_explicit_default_as_untuned(default):
    assert (
        astra_fx.sparsify(models.create_mlp(), data=[models.create_correlated_inputs()], steps=200, **default)[
            0
        ].search.method
        == "fixed"
    )
