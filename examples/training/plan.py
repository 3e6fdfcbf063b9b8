"""Prints the training plan for the eligible series of a summary: `plan.py SUMMARY`."""

import hashlib
import json
import sys
from pathlib import Path

summary = json.loads(Path(sys.argv[1]).read_text())
eligible = [series for series in summary["series"] if series["primary_eligible"]]
files = [Path("data", Path(series["path"]).stem + ".pt") for series in eligible]
plan = {
    "payload_files": [
        {"path": str(file), "sha256": hashlib.sha256(file.read_bytes()).hexdigest()} for file in files
    ],
    "seed": 7,
    "epochs": 60,
    "steps": 5,
    "learning_rate": 0.01,
}
print(json.dumps(plan, indent=2))
