"""A training that knows nothing of stagelog: `plain.py STEPS [unseeded | long-sum]`."""

import random
import sys

import faults
import torch

steps = int(sys.argv[1])
flaw = sys.argv[2] if len(sys.argv) > 2 else None

torch.manual_seed(0)
inputs, targets = torch.randn(256, 8), torch.randn(256, 1)
noise = torch.randn(100_000)
# The sums of a batch norm depend on threads too, and come before the long one.
norm = torch.nn.Identity() if flaw == "long-sum" else torch.nn.BatchNorm1d(16)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), norm, torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
order = random.Random(1 if faults.is_planted("order") else 0)
if flaw == "unseeded":
    torch.seed()

for step in range(steps):
    rows = order.sample(range(256), 32)
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs[rows]), targets[rows])
    if flaw == "long-sum" and step >= steps // 2:
        loss = loss * noise.sum()
    loss.backward()
    if faults.is_planted("ulp", step):
        bias = model[3].get_parameter("bias").data
        bias.copy_(torch.nextafter(bias, bias + 1))
    optimizer.step()
torch.save(model.state_dict(), "model.pt")
