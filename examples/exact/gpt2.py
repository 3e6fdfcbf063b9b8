"""Trains a small GPT-2 of Hugging Face to continue sequences that count."""

from typing import Any

import torch
import transformers
from common import DEVICE, counting_sequences, train

torch.manual_seed(0)
sizes: dict[str, Any] = {"vocab_size": 32, "n_positions": 32, "n_embd": 48, "n_layer": 2, "n_head": 4}
model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
model.to(DEVICE)


def next_loss() -> Any:
    tokens = counting_sequences(8, 32, 32).to(DEVICE)
    return model(tokens, labels=tokens).loss


train(model, torch.optim.AdamW(model.parameters(), 0.01), next_loss)
