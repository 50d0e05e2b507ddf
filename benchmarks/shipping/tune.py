"""Writes mlp.onnx, and tunes it with MetaSchedule into the directory `logs`."""

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule

GRAPH = """<ir_version: 9, opset_import: ["" : 18]> mlp (float[128,512] x) => (float[128,128] y) {
    a = MatMul(x, first)
    b = Relu(a)
    y = MatMul(b, second)
}"""
WEIGHT_SHAPES = {"first": (512, 256), "second": (256, 128)}


def create_model() -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    rng = np.random.default_rng(0)
    for name, shape in WEIGHT_SHAPES.items():
        weights = rng.standard_normal(shape, "float32") / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def main() -> None:
    model = create_model()
    onnx.save(model, "mlp.onnx")
    target = tvm.target.Target({"kind": "llvm", "num-cores": 1})
    with target:
        module = relax.get_pipeline("zero")(from_onnx(model))
    meta_schedule.relax_integration.tune_relax(
        module,
        params={},
        target=target,
        work_dir="logs",
        max_trials_global=16,
        num_trials_per_iter=8,
        cost_model="random",  # which needs no xgboost
        strategy="replay-trace",
        seed=0,
    )


if __name__ == "__main__":
    main()
