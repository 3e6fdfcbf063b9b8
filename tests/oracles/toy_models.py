"""Writes small ONNX models that take x: `toy_models.py FOLDER [SEED]`."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
random = np.random.default_rng(int(sys.argv[2]) if len(sys.argv) > 2 else 0)
weights = numpy_helper.from_array(random.normal(size=(4, 300)).astype(np.float32), "w")


def save(name: str, nodes: list[onnx.NodeProto], batch: int | str = "n", external: bool = False) -> None:
    is_dense = nodes[0].op_type == "MatMul"
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [batch, 4])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [batch, 300 if is_dense else 4])
    graph = helper.make_graph(nodes, name, [x], [y], [weights] if is_dense else [])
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
