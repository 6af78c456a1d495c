"""`sparsify` on two ranks that receive different batches."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import astra_fx
from astra_fx.model.dtensor_utils import gather_full_tensor
from tests import models, utils

CASES = ["ddp before", "ddp after", "fsdp", "manual all-reduce", "zero"]


def train_replica(case, rank):
    model = models.create_mlp() if case == "zero" else models.create_trained_mlp()
    if case != "ddp after":
        astra_fx.sparsify(model, steps=60)
    if case == "fsdp":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    elif case != "manual all-reduce":
        model = nn.parallel.DistributedDataParallel(model)
    if case == "ddp after":
        astra_fx.sparsify(model, steps=60)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    if case == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2)
    snapshots = []
    for step in range(60):
        x, y = models.create_batch(2 * step + rank, row_count=1024 if rank else 32)  # One rank has enough rows first.
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        for parameter in model.parameters() if case == "manual all-reduce" else ():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        if step in (15, 30, 59):
            snapshots.append(torch.cat([gather_full_tensor(parameter).flatten() for parameter in model.parameters()]))
    return snapshots, utils.get_start_modes(model), bool(astra_fx.verify(model))


@pytest.fixture(scope="module", name="results")
def run_workers(tmp_path_factory):
    directory = utils.run_two_ranks("tests.training.test_replicas", tmp_path_factory.mktemp("ranks"))
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    ("case", "start_mode"), list(zip(CASES, ["one shot"] * 2 + ["search at once"] * 2 + ["search"], strict=True))
)
def test_sparsify_keeps_replicas_equal_and_ends_sparse(results, case, start_mode):
    (first, start_modes, is_sparse), (second, _, _) = (rank_results[case] for rank_results in results)
    assert all(map(torch.equal, first, second))
    assert start_modes == [start_mode] * 2
    assert is_sparse


def test_sparsify_skips_dense_phase_for_sharded_pretrained_model(results):
    early_weights, _, _ = results[0]["fsdp"][0]
    dense = torch.cat([parameter.detach().flatten() for parameter in models.create_trained_mlp().parameters()])
    assert early_weights.abs().sum() < 0.9 * dense.abs().sum()


if __name__ == "__main__":
    directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    torch.save({case: train_replica(case, rank) for case in CASES}, directory / f"{rank}.pt")
    dist.destroy_process_group()
