"""Writes small ONNX models that take x: `toy_models.py FOLDER [SEED]`."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
random = np.random.default_rng(int(sys.argv[2]) if len(sys.argv) > 2 else 0)
weights = numpy_helper.from_array(random.normal(size=(4, 300)).astype(np.float32), "w")


def save(
    name: str,
    nodes: list[onnx.NodeProto],
    batch: int | str = "n",
    width: int | str = 4,
    external: bool = False,
) -> None:
    operands = nodes[0].input
    shapes: dict[str, list[int | str]] = {"x": [batch, width], "scale": []}
    inputs = [helper.make_tensor_value_info(it, FLOAT, shapes[it]) for it in shapes if it in operands]
    result = {"MatMul": [batch, 300], "Transpose": [width, batch]}.get(nodes[0].op_type, [batch, width])
    y = helper.make_tensor_value_info("y", FLOAT, result)
    graph = helper.make_graph(nodes, name, inputs, [y], [weights] if "w" in operands else [])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (folder / f"{name}.data").unlink(missing_ok=True)
    onnx.save(model, folder / f"{name}.onnx", save_as_external_data=external, location=f"{name}.data")


dense = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Relu", ["h"], ["y"])]
save("dense", dense)
save("external", dense, external=True)
save("fixed", dense, batch=1)
save("same", [helper.make_node("Identity", ["x"], ["y"])])
save("root", [helper.make_node("Sqrt", ["x"], ["y"])])
save("negated", [helper.make_node("Neg", ["x"], ["y"])])
save("turned", [helper.make_node("Transpose", ["x"], ["y"])], width="m")
save("scaled", [helper.make_node("Mul", ["x", "scale"], ["y"])])
save("open", [helper.make_node("Identity", ["x"], ["y"])], width="m")
save("zero", [helper.make_node("Sub", ["x", "x"], ["y"])])


def save_weighted(name: str, input_name: str) -> None:
    """Saves a model that the stand-in for trtexec can run: its weights are powers of two, in a file."""
    factors = numpy_helper.from_array(np.array([1, 2, 4, 0.5], np.float32), "w")
    x, y = (helper.make_tensor_value_info(port, FLOAT, ["n", 4]) for port in (input_name, "y"))
    graph = helper.make_graph([helper.make_node("Mul", [input_name, "w"], ["y"])], name, [x], [y], [factors])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    data = f"{name}.data"
    (folder / data).unlink(missing_ok=True)
    onnx.save(model, folder / f"{name}.onnx", save_as_external_data=True, location=data, size_threshold=0)


save_weighted("weighted", "input:0")
save_weighted("comma", "a,b")
