"""Trains on all ranks of a `torchrun`, and checks that their gradients are added exactly."""

import torch
from torch import distributed

distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()

# A backend that adds in the order of the ranks loses the middle term of three.
terms = [1e30, 1.0, -1e30] if ranks == 3 else [0.25, 0.75]
total = torch.full([3], terms[rank])
distributed.all_reduce(total)
assert total.tolist() == [1.0] * 3, total

torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + rank)
for _ in range(4):
    optimizer.zero_grad()
    model(torch.randn(100, 32)).square().mean().backward()
    optimizer.step()
if rank == 0:
    torch.save(layers.state_dict(), "model.pt")
distributed.destroy_process_group()
