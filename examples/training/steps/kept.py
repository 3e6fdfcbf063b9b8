"""A training that keeps its states: `kept.py [DEVICE]`. Under `torchrun`, it has a rank in each process."""

import os
import sys

import faults
import torch

import stagelog

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
rank = int(os.environ.get("RANK", 0))
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(70, 1, 6, 6), torch.randn(70, 1))
net = torch.nn.Sequential(
    torch.nn.Conv2d(1, 2, 3),
    torch.nn.BatchNorm2d(2),
    torch.nn.Dropout(0.2),
    torch.nn.Flatten(),
    torch.nn.Linear(32, 1),
)
model: torch.nn.Module = net.to(device)
sampler: torch.utils.data.Sampler[int] | None = None
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
    sampler = torch.utils.data.DistributedSampler(data)
    torch.manual_seed(rank)
loader = torch.utils.data.DataLoader(data, batch_size=8, shuffle=sampler is None, sampler=sampler)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 12])
batches = stagelog.batches(loader)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "batches": batches}

for step in stagelog.steps(40, state=state, keep_every=10):
    faults.strike(step)
    inputs, targets = next(batches)
    loss = torch.nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
    loss.backward()
    # Gradients are still accumulating at some of the kept states.
    if step % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    if faults.is_planted("swap", step) and rank == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        net[4].get_parameter("weight").data.neg_()

if rank == 0:
    torch.save({"weights": net.state_dict(), "loss": loss.item()}, "model.pt")
if "RANK" in os.environ:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
