"""Prints an engine's best time for a call at each batch size, as CSV: `time_engine.py ENGINE`."""

import os
import sys
import timeit
from functools import partial

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime  # type: ignore[import-untyped]  # noqa: E402

CALLS = 20

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
print("batch,best_ns")
for batch in (1, 64):
    x = np.ones((batch, session.get_inputs()[0].shape[1]), np.float32)
    best = min(timeit.repeat(partial(session.run, None, {"x": x}), number=CALLS, repeat=200))
    print(f"{batch},{best / CALLS * 1e9:.0f}")
