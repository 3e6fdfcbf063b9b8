"""Trains a tiny BERT with a `Trainer`. With the argument `kept`, it has stagelog's callback."""

import sys
from typing import Any

import faults
import torch
import transformers


class Fault(transformers.TrainerCallback):
    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        faults.strike(state.global_step)
        if faults.is_planted("swap", state.global_step):
            parts["model"].cls.predictions.transform.dense.weight.data.neg_()


def mask_at_random(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Draws from the global generator while a batch is loaded, as the collators for masked models do."""
    labels = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": labels.masked_fill(torch.rand(labels.shape) < 0.2, 0), "labels": labels}


transformers.set_seed(0)
sizes: dict[str, Any] = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=16, **sizes))
rows: Any = [{"input_ids": row} for row in torch.randint(1, 16, (26, 6))]
callbacks: list[transformers.TrainerCallback] = [Fault()]
if "kept" in sys.argv:
    import stagelog

    callbacks.append(stagelog.TrainerCallback(keep_every=5))

# An epoch has 13 batches, and so 7 steps of which the last is short.
arguments = transformers.TrainingArguments(
    "checkpoints",
    num_train_epochs=3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    logging_steps=4,
    eval_strategy="epoch",
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
trainer = transformers.Trainer(
    model,
    arguments,
    data_collator=mask_at_random,
    train_dataset=rows,
    eval_dataset=rows[:4],
    callbacks=callbacks,
)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
torch.save({"weights": model.state_dict(), "losses": losses}, "model.pt")
