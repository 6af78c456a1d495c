"""DDP and FSDP2, in real two-process runs over gloo on the loopback interface."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor.debug import CommDebugMode

import astra_fx
from astra_fx.model.dtensor_utils import gather_full_tensor
from astra_fx.runtime.sparse_module import get_searches_by_name
from tests import models, utils

STEPS, CHECKPOINT_STEP = 30, 15
CASES = [
    ("ddp", "before", "2:4"),
    ("ddp", "after", "80%/global"),
    ("fsdp", "before", "2:4"),
    ("fsdp", "after", "2:4"),
    ("fsdp", "after", "75%/row"),
    ("fsdp", "before", "80%"),
    ("fsdp", "after", "80%/global"),
    ("fsdp", "after", "50%/channel"),
]
CHECKPOINTED_PATTERNS = ["2:4", "80%/global"]


def create_model_and_optimizer(engine, order, pattern):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 13), nn.Tanh(), nn.Linear(13, 4))  # 13 rows.
    if order == "before":
        astra_fx.sparsify(model, pattern, steps=STEPS, compile=False)
    if engine == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    if engine == "fsdp":
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    if order == "after":
        astra_fx.sparsify(model, pattern, steps=STEPS, compile=False)
    return model, torch.optim.AdamW(model.parameters(), 1e-2)


def train_model(model, optimizer, steps):
    """Train for ``steps``, and return the collective count of the optimizer step before `CHECKPOINT_STEP`."""
    rows = slice(dist.get_rank(), None, 2) if dist.is_initialized() else slice(None)
    counts = []
    for step in steps:
        x, y = models.create_batch(step)
        optimizer.zero_grad()
        F.mse_loss(model(x[rows]), y[rows]).backward()
        if step == CHECKPOINT_STEP - 1 and dist.is_initialized():
            with CommDebugMode() as communication:
                optimizer.step()
            counts.append(communication.get_total_counts())
        else:
            optimizer.step()
    return counts


def get_training_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def run_rank(rank, output_directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{output_directory}/store", rank=rank, world_size=2)
    results = {}
    for case in CASES:
        model, optimizer = create_model_and_optimizer(*case)
        [collective_count] = train_model(model, optimizer, range(CHECKPOINT_STEP))
        if case[:2] == ("fsdp", "after") and case[2] in CHECKPOINTED_PATTERNS:
            checkpoint = output_directory / str(CHECKPOINTED_PATTERNS.index(case[2]))
            dcp.save(get_training_state(model, optimizer), checkpoint_id=checkpoint)
            model, optimizer = create_model_and_optimizer(*case)
            load_checkpoint(model, optimizer, checkpoint)
        train_model(model, optimizer, range(CHECKPOINT_STEP, STEPS))
        if case[:2] == ("fsdp", "after") and case[2] in CHECKPOINTED_PATTERNS:
            checkpoint = output_directory / f"frozen-{CHECKPOINTED_PATTERNS.index(case[2])}"
            dcp.save(get_training_state(model, optimizer), checkpoint_id=checkpoint)
            model, optimizer = create_model_and_optimizer(*case)
            load_checkpoint(model, optimizer, checkpoint)
        inner = getattr(model, "module", model)
        row_count = get_searches_by_name(inner)["2.weight"].weights[-1].packed_mask.numel() * 8 // 32
        verified = bool(astra_fx.verify(astra_fx.finalize(model))) and astra_fx.report(model).sparsity > 0.4
        verified &= isinstance(inner[2], FSDPModule) == (case[0] == "fsdp")
        results[case] = [gather_full_tensor(p) for p in model.parameters()], collective_count, row_count, verified
    try:
        model = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 4))
        astra_fx.sparsify(fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,))), "50%/4x4")
    except ValueError as error:
        results["error_message"] = str(error)
    if rank == 0:
        torch.save(results, output_directory / "results.pt")
    dist.destroy_process_group()


def load_checkpoint(model, optimizer, checkpoint):
    state = get_training_state(model, optimizer)
    dcp.load(state, checkpoint_id=checkpoint)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return utils.run_two_ranks("tests.model.test_dtensor_utils", tmp_path_factory.mktemp("ranks"))


def assert_weights_match(weights, model):
    for actual, expected in zip(weights, model.parameters(), strict=True):
        assert (actual == 0).equal(expected == 0)
        torch.testing.assert_close(actual, expected.detach(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_sparsify_on_two_ranks_matches_a_single_process(output_directory, case):
    weights, collective_count, row_count, verified = torch.load(output_directory / "results.pt")[case]
    model, optimizer = create_model_and_optimizer(None, *case[1:])
    train_model(model, optimizer, range(STEPS))
    assert_weights_match(weights, model)
    assert verified
    assert row_count == (7 if case[0] == "fsdp" else 13)
    assert (collective_count > 0) == (case[0] == "fsdp" and case[2] not in ("2:4", "75%/row"))


@pytest.mark.parametrize("pattern", CHECKPOINTED_PATTERNS)
def test_sharded_checkpoint_resumes_in_a_single_process(output_directory, pattern):
    model, optimizer = create_model_and_optimizer(None, "after", pattern)
    load_checkpoint(model, optimizer, output_directory / str(CHECKPOINTED_PATTERNS.index(pattern)))
    assert model[0].search.state.step_count == CHECKPOINT_STEP
    train_model(model, optimizer, range(CHECKPOINT_STEP, STEPS))
    assert_weights_match(torch.load(output_directory / "results.pt")["fsdp", "after", pattern][0], model)


@pytest.mark.parametrize("pattern", CHECKPOINTED_PATTERNS)
def test_frozen_sharded_checkpoint_resumes_in_a_single_process(output_directory, pattern):
    model, optimizer = create_model_and_optimizer(None, "after", pattern)
    load_checkpoint(model, optimizer, output_directory / f"frozen-{CHECKPOINTED_PATTERNS.index(pattern)}")
    expected = model[2].weight == 0
    train_model(model, optimizer, range(2))
    assert model[2].search.get_pruned_mask(model[2].search.weights[-1]).equal(expected)
    assert (model[2].weight == 0).equal(expected)


def test_sparsify_rejects_shards_that_split_a_block(output_directory):
    assert "would split the scopes" in torch.load(output_directory / "results.pt")["error_message"]


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), Path(sys.argv[1]))
