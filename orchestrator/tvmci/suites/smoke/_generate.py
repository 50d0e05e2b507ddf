"""Writes the smoke suite's small ONNX models: `python _generate.py OUTPUT_DIRECTORY`."""

import math
import sys
from pathlib import Path

import numpy as np
import onnx

# Each graph is in ONNX's text syntax. Inputs named `w_*` and `b_*` become seeded weights and biases.
GRAPHS = [
    """
    mlp (float[4, 64] x, float[32, 64] w_in, float[32] b_in, float[10, 32] w_out, float[10] b_out)
        => (float[4, 10] logits) {
        dense = Gemm <transB = 1> (x, w_in, b_in)
        hidden = Relu (dense)
        logits = Gemm <transB = 1> (hidden, w_out, b_out)
    }
    """,
    """
    convnet (float[1, 3, 16, 16] image, float[8, 3, 3, 3] w_in, float[8] b_in, float[8, 8, 3, 3] w_mid,
             float[10, 72] w_out, float[10] b_out) => (float[1, 10] logits) {
        edges = Conv <pads = [1, 1, 1, 1]> (image, w_in, b_in)
        active = Relu (edges)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
        features = Conv <strides = [2, 2]> (pooled, w_mid)
        flat = Flatten (features)
        logits = Gemm <transB = 1> (flat, w_out, b_out)
    }
    """,
    """
    attention (float[2, 8, 16] x, float[16, 16] w_query, float[16, 16] w_key, float[16, 16] w_value)
        => (float[2, 8, 16] y) <float scale = {0.25}> {
        query = MatMul (x, w_query)
        key = MatMul (x, w_key)
        value = MatMul (x, w_value)
        key_columns = Transpose <perm = [0, 2, 1]> (key)
        scores = MatMul (query, key_columns)
        scaled = Mul (scores, scale)
        shares = Softmax <axis = -1> (scaled)
        context = MatMul (shares, value)
        y = Add (x, context)
    }
    """,
    """
    embedding (int64[batch, 6] tokens, float[100, 16] w_table, float[4, 16] w_out, float[4] b_out)
        => (float[batch, 4] logits) {
        vectors = Gather (w_table, tokens)
        mean = ReduceMean <axes = [1], keepdims = 0> (vectors)
        logits = Gemm <transB = 1> (mean, w_out, b_out)
    }
    """,
]


def build_model(graph_text: str) -> onnx.ModelProto:
    """Parse one of GRAPHS, and turn its weight and bias inputs into initializers."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + graph_text)
    rng = np.random.default_rng(0)
    for value in list(model.graph.input):
        if value.name.startswith(("w_", "b_")):
            shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            weight = rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, value.name))
            model.graph.input.remove(value)
    return model


def main(output_directory: Path) -> None:
    for model in map(build_model, GRAPHS):
        onnx.save(model, output_directory / f"{model.graph.name}.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
