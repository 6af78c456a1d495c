"""Sparse training under FSDP2, with a distributed checkpoint. On GPUs if there are any, else over gloo.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/fsdp.py
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import astra_fx

STEPS = 200
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = dist.init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)
target_weight = torch.randn(64, 8, device=device) / 8
model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 8)).to(device)
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
astra_fx.sparsify(model, steps=STEPS)  # Call it before or after sharding.

optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
torch.manual_seed(1 + dist.get_rank())
for _ in range(STEPS):
    x = torch.randn(64, 64, device=device)
    loss = (model(x) - (x @ target_weight).tanh()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# The optimizer's state dict includes the search state, sharded like the weights.
dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id="out/fsdp")
report = astra_fx.report(astra_fx.finalize(model))  # Every rank makes these calls.
if dist.get_rank() == 0:
    print(f"{report}\nloss {loss.item():.4f}")
dist.destroy_process_group()
