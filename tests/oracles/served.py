"""Holds an installed model against its source, as Triton would see it: `served.py SOURCE MODEL_FOLDER`.

The configuration must parse with Triton's own schema and describe the model, and the highest version
must give the source's outputs at batch 8, for inputs that stagelog has never seen.
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2  # type: ignore[import-untyped]

BATCH = 8
TYPES = {"tensor(float)": "FP32", "tensor(int32)": "INT32", "tensor(int64)": "INT64"}

source, folder = Path(sys.argv[1]), Path(sys.argv[2])
config = text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
assert (config.name, config.platform) == (folder.name, "onnxruntime_onnx")
version = max(int(entry.name) for entry in folder.iterdir() if entry.is_dir())
original = onnxruntime.InferenceSession(source)
# Only with the level 2 does Triton run the graph as it was checked.
assert config.optimization.graph.level == 2
as_saved = onnxruntime.SessionOptions()
as_saved.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
served = onnxruntime.InferenceSession(folder / str(version) / "model.onnx", as_saved)

for declared, actual in [(config.input, served.get_inputs()), (config.output, served.get_outputs())]:
    assert [port.name for port in declared] == [port.name for port in actual]
    for port, real in zip(declared, actual, strict=True):
        assert model_config_pb2.DataType.Name(port.data_type) == f"TYPE_{TYPES[real.type]}"
        dims = [length if isinstance(length, int) else -1 for length in real.shape] or [1]
        assert [-1] * (config.max_batch_size > 0) + list(port.dims) == dims, (port, dims)

random = np.random.default_rng(1)
inputs = {}
for port in original.get_inputs():
    open_lengths = [BATCH] + [48] * len(port.shape)
    shape = [n if isinstance(n, int) and n > 0 else open_lengths[at] for at, n in enumerate(port.shape)]
    values = random.normal(size=shape) if port.type == "tensor(float)" else random.integers(2, size=shape)
    dtype = TYPES[port.type].lower().replace("fp", "float")
    inputs[port.name] = np.asarray(values, dtype=dtype)
for expected, found in zip(original.run(None, inputs), served.run(None, inputs), strict=True):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, equal_nan=False)
print(f"version {version}, batch {config.max_batch_size}, {config.instance_group[0].count} instances")
