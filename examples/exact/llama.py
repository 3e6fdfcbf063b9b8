"""Trains a small Llama under Hugging Face's `Trainer`. With a second argument `bf16`, it uses autocast."""

import sys
from typing import Any

import transformers
from common import DEVICE, STEPS, counting_sequences, save

transformers.set_seed(0)
sizes: dict[str, Any] = {
    "vocab_size": 32,
    "hidden_size": 48,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
rows: Any = [{"input_ids": row, "labels": row} for row in counting_sequences(256, 32, 32)]
arguments = transformers.TrainingArguments(
    "checkpoints",
    max_steps=STEPS,
    learning_rate=0.01,
    lr_scheduler_type="cosine",
    weight_decay=0.1,
    bf16="bf16" in sys.argv,
    use_cpu=DEVICE == "cpu",
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.remove_callback(transformers.PrinterCallback)
trainer.train()
save(model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
