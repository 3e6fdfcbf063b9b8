"""Two optimizers that take turns, gradient accumulation, autocast, and a loader with a worker."""

import torch


class Inner(torch.optim.SGD):
    """An optimizer whose step calls that of another."""

    def step(self, closure=None):
        return super().step(closure)


torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(48, 4, 6))
loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True, num_workers=1)
writer = torch.nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
critic = torch.nn.LSTM(6, 1, batch_first=True)
optimizers = [torch.optim.SGD(writer.parameters(), 0.1, 0.9), Inner(critic.parameters(), 0.1)]

for position, (batch,) in enumerate(loader):
    with torch.autocast("cpu", torch.bfloat16):
        written = writer(batch)
    critic(written.float())[0].square().mean().backward()
    if position % 3 == 2:
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
torch.save([writer.state_dict(), critic.state_dict()], "model.pt")
