"""Trains an LSTM with two layers to continue sequences that count."""

import torch
from common import DEVICE, counting_sequences, train
from torch import nn

torch.manual_seed(0)
embedding = nn.Embedding(16, 32)
lstm = nn.LSTM(32, 48, num_layers=2, dropout=0.1, batch_first=True)
head = nn.Linear(48, 16)
model = nn.ModuleList([embedding, lstm, head]).to(DEVICE)


def next_loss() -> torch.Tensor:
    symbols = counting_sequences(64, 7, 16).to(DEVICE)
    hidden, _ = lstm(embedding(symbols[:, :-1]))
    return nn.functional.cross_entropy(head(hidden).transpose(1, 2), symbols[:, 1:])


train(model, torch.optim.AdamW(model.parameters(), 0.03), next_loss)
