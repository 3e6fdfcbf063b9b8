"""Continues a text greedily with the pretrained distilgpt2, and saves the logits of each new token."""

from typing import Any

import torch
import transformers
from common import DEVICE, STEPS

NAME = "distilbert/distilgpt2"

tokenizer: Any = transformers.AutoTokenizer.from_pretrained(NAME)
model: Any = transformers.AutoModelForCausalLM.from_pretrained(NAME)
model.to(DEVICE)
prompt = tokenizer("The best way to check a result is to", return_tensors="pt").to(DEVICE)
answer = model.generate(
    **prompt,
    max_new_tokens=STEPS,
    do_sample=False,
    output_logits=True,
    return_dict_in_generate=True,
    pad_token_id=tokenizer.eos_token_id,
)
print(tokenizer.decode(answer.sequences[0]))
torch.save({"tokens": answer.sequences, "logits": torch.cat(answer.logits)}, "model.pt")
