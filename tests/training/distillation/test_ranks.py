"""`distill` on two ranks against one process, and after an interruption."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import astra_fx
from astra_fx.model.dtensor_utils import gather_full_tensor
from astra_fx.training.distillation import checkpoints
from tests import models, utils

STEPS = 12
CASES = [("ddp", None), ("fsdp", None), ("fsdp", 8)]


class SimulatedInterrupt(BaseException):
    pass


def interrupt_at_step_7(step_count, _):
    if step_count == 7:
        raise SimulatedInterrupt


def create_student_and_teacher(engine=None, rotate=None):
    teacher, model = models.create_mlp(hidden_features=36), models.create_mlp(hidden_features=36)
    astra_fx.prune(model, [models.create_batch()[0]], method="magnitude", rotate=rotate)
    for network in (model, teacher) if engine == "fsdp" else ():
        for module in (network[0], network[2], network):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    return torch.nn.parallel.DistributedDataParallel(model) if engine == "ddp" else model, teacher


def create_data(rows=slice(None), count=10):
    """The second half of each batch mirrors the first, so that both halves' outputs have the same magnitude."""
    halves = [models.create_batch(step, row_count=32)[0] for step in range(count)]
    return [torch.cat([half, -half])[rows] for half in halves]


def run_worker(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    checkpoints.CHECKPOINT_INTERVAL_SECONDS, results = 0.0, {}
    local_batches = create_data(slice(32 * rank, 32 * rank + 32), count=10 + rank)
    for case in CASES:
        options, reported_steps = {"steps": STEPS, "loss": "kl", "journal": directory / "journal"}, []
        uninterrupted = astra_fx.distill(*create_student_and_teacher(*case), local_batches, steps=STEPS, loss="kl")
        with contextlib.suppress(SimulatedInterrupt):
            astra_fx.distill(*create_student_and_teacher(*case), local_batches, **options, progress=interrupt_at_step_7)
        resumed = astra_fx.distill(
            *create_student_and_teacher(*case),
            local_batches,
            **options,
            progress=lambda step_count, _, reported_steps=reported_steps: reported_steps.append(step_count),
        )
        results[case] = (
            *(
                [gather_full_tensor(parameter) for parameter in model.parameters()]
                for model in (uninterrupted, resumed)
            ),
            reported_steps,
        )
    torch.save(results, directory / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module", name="results")
def run_workers(tmp_path_factory):
    directory = utils.run_two_ranks("tests.training.distillation.test_ranks", tmp_path_factory.mktemp("ranks"))
    assert not list((directory / "journal").iterdir())
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_distill_on_two_ranks_matches_single_process(results, case):
    initial_model, _ = create_student_and_teacher(None, case[1])
    single_process_model = astra_fx.distill(
        *create_student_and_teacher(None, case[1]), create_data(), steps=STEPS, loss="kl"
    )
    expected, first, second, before = (
        torch.cat([weight.detach().flatten() for weight in weights])
        for weights in (
            single_process_model.parameters(),
            results[0][case][0],
            results[1][case][0],
            initial_model.parameters(),
        )
    )
    assert first.equal(second)
    assert (first == 0).equal(expected == 0)
    assert utils.compute_relative_error(first - before, expected - before) < 0.05


@pytest.mark.parametrize("case", CASES, ids=str)
def test_distill_on_two_ranks_resumes_to_identical_weights(results, case):
    uninterrupted, resumed, steps = results[0][case]
    assert steps == list(range(8, STEPS + 1))
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


@pytest.mark.parametrize(("change", "first_step"), [("nothing", 8), ("the data", 1), ("the last file", 7)])
def test_distill_resumes_from_last_intact_checkpoint_of_same_run(change, first_step, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHECKPOINT_INTERVAL_SECONDS", 0.0)
    with pytest.raises(SimulatedInterrupt):
        astra_fx.distill(
            *create_student_and_teacher(), create_data(), steps=STEPS, journal=tmp_path, progress=interrupt_at_step_7
        )
    if change == "the last file":
        last_file = next(file for file in tmp_path.iterdir() if b"[0, 7]" in file.read_bytes())
        last_file.write_bytes(last_file.read_bytes()[:-1])
    batches, reported_steps = create_data(count=9 if change == "the data" else 10), []
    model = astra_fx.distill(
        *create_student_and_teacher(),
        batches,
        steps=STEPS,
        journal=tmp_path,
        progress=lambda step_count, _: reported_steps.append(step_count),
    )
    assert reported_steps[0] == first_step
    assert utils.has_same_state(model, astra_fx.distill(*create_student_and_teacher(), batches, steps=STEPS))


if __name__ == "__main__":
    run_worker(int(sys.argv[2]), Path(sys.argv[1]))
