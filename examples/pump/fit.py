"""Fits a nearest-centre classifier of the valve's level, and saves it as ONNX: `fit.py DATA SPLIT MODEL`."""

import json
import math
import sys
from pathlib import Path
from statistics import fmean

from onnx import TensorProto, helper
from safetensors.numpy import load_file

VALVE = 1

data = load_file(sys.argv[1])
x, levels = data["x"].tolist(), data["h"][:, VALVE].tolist()
rows = json.loads(Path(sys.argv[2]).read_text())["rows"]["source"]
width, count = len(x[0]), max(levels) + 1
# fmean and fsum round once, so the model has the same bytes on every machine.
centres = [
    [fmean(x[row][at] for row in rows if levels[row] == level) for at in range(width)]
    for level in range(count)
]
weights = [value for centre in centres for value in centre]
biases = [-math.fsum(value * value for value in centre) / 2 for centre in centres]

graph = helper.make_graph(
    [helper.make_node("Gemm", ["x", "weights", "biases"], ["scores"], transB=1)],
    "valve",
    [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", width])],
    [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", count])],
    [
        helper.make_tensor("weights", TensorProto.FLOAT, [count, width], weights),
        helper.make_tensor("biases", TensorProto.FLOAT, [count], biases),
    ],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
Path(sys.argv[3]).write_bytes(model.SerializeToString())
