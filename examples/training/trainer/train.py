"""Trains a classifier for each payload file of a hand-off: `train.py MANIFEST RESULTS`."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

LEVELS = 4


def train(data: dict[str, Any], settings: dict[str, Any]) -> tuple[torch.nn.Module, dict[str, float]]:
    torch.manual_seed(settings["seed"])
    x, h, source = data["x"].float(), data["h"], data["masks"]["source"]
    x = (x - x[source].mean(0)) / x[source].std(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(x.shape[1], 4),
        torch.nn.Linear(4, LEVELS * h.shape[1]),
        torch.nn.Unflatten(1, (LEVELS, h.shape[1])),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=settings["learning_rate"])
    rows = source.nonzero().flatten()
    for _ in range(settings["epochs"]):
        for batch in rows[torch.randperm(len(rows))].chunk(settings["steps"]):
            optimizer.zero_grad()
            torch.autograd.backward(torch.nn.functional.cross_entropy(model(x[batch]), h[batch]))
            optimizer.step()
    right = (model(x).argmax(1) == h).all(1).float()
    return model, {part: right[mask].mean().item() for part, mask in data["masks"].items()}


def main(manifest: dict[str, Any], results: Path) -> None:
    # The order of a sum depends on the number of threads.
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    results.mkdir(exist_ok=True)
    scores = {}
    for file in manifest["payload_files"]:
        path = Path(file["path"])
        model, scores[path.stem] = train(torch.load(path, weights_only=True), manifest)
        torch.save(model.state_dict(), results / path.name)
    (results / "scores.json").write_text(json.dumps(scores, indent=2) + "\n")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
