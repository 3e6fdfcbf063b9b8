"""Holds the bits of each case against those that are frozen. `vectors.py add` freezes cases that are new."""

import hashlib
import json
import sys
from pathlib import Path

import torch
from cases import CASES, inputs_of, results_of

import stagelog

FROZEN = Path(__file__).with_name("vectors-1.json")
KINDS = [
    ("ordinary", torch.float32),
    ("heavy-tailed", torch.float32),
    ("special", torch.float32),
    ("special", torch.bfloat16),
    ("heavy-tailed", torch.float16),
]


def digest(results):
    hasher = hashlib.sha256()
    for result in results:
        elements = result.cpu().contiguous().flatten().clone().view(torch.uint8)
        hasher.update(f"{result.dtype} {list(result.shape)}".encode() + elements.numpy().tobytes())
    return hasher.hexdigest()[:12]


def digests_of(name):
    return " ".join(
        digest(results_of(name, inputs_of(name, 0, *kind), has_all_gradients=False)) for kind in KINDS
    )


def differing_cases():
    frozen = json.loads(FROZEN.read_text())
    with stagelog.exact(version=1):
        return [name for name in {**CASES, **frozen} if digests_of(name) != frozen.get(name)]


if __name__ == "__main__":
    if sys.argv[1:] == ["add"]:
        with stagelog.exact(version=1):
            computed = {name: digests_of(name) for name in CASES}
        FROZEN.write_text(json.dumps({**computed, **json.loads(FROZEN.read_text())}, indent=1) + "\n")
    differing = differing_cases()
    print(f"{len(CASES) - len(differing)} of {len(CASES)} cases have their frozen bits")
    sys.exit(f"these differ: {', '.join(differing)}" if differing else 0)
