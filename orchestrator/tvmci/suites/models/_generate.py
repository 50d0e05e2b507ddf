"""Writes real architectures with seeded weights as ONNX models: `python _generate.py OUTPUT_DIRECTORY`.

A model's bytes identify its results, and they depend on the order in which nodes and weights are added.
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

LIGHT_MODELS_DIRECTORY = Path(onnx.__file__).parent / "backend/test/data/light"
LIGHT_MODELS = ["densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "squeezenet"]
OPSET = 17
IR_VERSION = 8
# Each stage's expansion factor, output channels, number of blocks, and the stride of its first block.
MOBILENET_V2_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]
BERT_LAYER_COUNT = 2
BERT_WIDTH = 128
BERT_HEAD_COUNT = 2
BERT_HEAD_WIDTH = BERT_WIDTH // BERT_HEAD_COUNT
BERT_VOCABULARY_SIZE = 30522
BERT_MAX_TOKENS = 512


class GraphBuilder:
    """A graph under construction. Each `add_` method returns the name of the value that it adds."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def add_constant(self, value: ArrayLike, dtype: str = "float32") -> str:
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_integers(self, *values: int) -> str:
        return self.add_constant(values, "int64")

    def add_normal_weights(self, shape: Sequence[int], std: float = 0.05) -> str:
        return self.add_constant(self.rng.standard_normal(shape, np.float32) * std)

    def add_positive_weights(self, shape: Sequence[int], mean: float = 1) -> str:
        return self.add_constant(self.rng.uniform(0.8, 1.2, shape) * mean)

    def add_filters(self, shape: Sequence[int], gain: float = 2) -> str:
        """Add weights, output channels first, that multiply a signal's power by `gain`. A ReLU halves it."""
        return self.add_normal_weights(shape, math.sqrt(gain / math.prod(shape[1:])))

    def build_model(
        self,
        name: str,
        inputs: list[onnx.ValueInfoProto],
        output_shape: Sequence[int | str],
        opset: int = OPSET,
    ) -> onnx.ModelProto:
        """Return the model whose output is that of the last node."""
        output = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, output_shape)
        graph = helper.make_graph(self.nodes, name, inputs, [output], self.initializers)
        return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", opset)])


def build_light_model(name: str) -> onnx.ModelProto:
    """Return one of onnx's light models, with seeded weights for its uniform ones, and no final Softmax."""
    original = onnx.load(LIGHT_MODELS_DIRECTORY / f"light_{name}.onnx")
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in original.graph.initializer}
    # The few trained weights are replaced too: their statistics do not fit the layers around them.
    weight_shapes = {key: array.shape for key, array in initializers.items() if array.dtype == np.float32}
    graph = GraphBuilder()
    for node in original.graph.node:
        if node.op_type == "ConstantOfShape":
            weight_shapes[node.output[0]] = tuple(initializers[node.input[0]].tolist())
        elif node.op_type != "Softmax":
            graph.nodes.append(node)

    consumer_op_types = {value: node.op_type for node in graph.nodes for value in node.input}
    for node in graph.nodes:
        next_op_type = consumer_op_types.get(node.output[0])
        for index, value in enumerate(node.input):
            if value in weight_shapes:
                node.input[index] = add_scaled_weights(
                    graph,
                    weight_shapes[value],
                    op_type=node.op_type,
                    input_index=index,
                    next_op_type=next_op_type,
                )
            elif value in initializers:
                node.input[index] = graph.add_constant(initializers[value], "int64")

    inputs = [value for value in original.graph.input if value.name not in initializers]
    output_shape = [dim.dim_value for dim in original.graph.output[0].type.tensor_type.shape.dim]
    model = graph.build_model(name, inputs, output_shape, original.opset_import[0].version)
    return onnx.version_converter.convert_version(model, OPSET)


def add_scaled_weights(
    graph: GraphBuilder, shape: Sequence[int], *, op_type: str, input_index: int, next_op_type: str | None
) -> str:
    """Add weights for an operator's input, at a scale that keeps activations near 1."""
    match op_type, input_index, next_op_type:
        case "Conv" | "Gemm", 1, _:
            return graph.add_filters(shape)
        case "Reshape", 0, "Gemm":
            return graph.add_normal_weights(shape, math.sqrt(1 / shape[-1]))
        case "BatchNormalization", 1, "Sum":  # residual branches add up, so each must be small
            return graph.add_positive_weights(shape, 0.3)
        case ("BatchNormalization", 1 | 4, _) | ("Unsqueeze", 0, "Mul"):  # scales and variances
            return graph.add_positive_weights(shape)
        case _:
            return graph.add_normal_weights(shape)


def build_mobilenet_v2() -> onnx.ModelProto:
    """Return MobileNetV2 at width 1, with batch normalization folded into convolutions as exporters do."""
    graph = GraphBuilder()
    relu6_bounds = graph.add_constant(0), graph.add_constant(6)

    def add_conv(
        x: str, shape: tuple[int, int, int, int], stride: int = 1, group: int = 1, gain: float = 2
    ) -> str:
        filters = graph.add_filters(shape, gain)
        bias = graph.add_normal_weights(shape[:1])
        return graph.add_node(
            "Conv", x, filters, bias, strides=[stride] * 2, pads=[shape[2] // 2] * 4, group=group
        )

    def add_relu6(x: str) -> str:
        return graph.add_node("Clip", x, *relu6_bounds)

    width = 32
    x = add_relu6(add_conv("image", (width, 3, 3, 3), stride=2))
    for expansion, channel_count, block_count, first_stride in MOBILENET_V2_STAGES:
        for block_index in range(block_count):
            is_residual = block_index > 0
            hidden_width = width * expansion
            stride = 1 if is_residual else first_stride
            y = add_relu6(add_conv(x, (hidden_width, width, 1, 1))) if expansion > 1 else x
            y = add_relu6(add_conv(y, (hidden_width, 1, 3, 3), stride=stride, group=hidden_width))
            y = add_conv(y, (channel_count, hidden_width, 1, 1), gain=0.2 if is_residual else 1)
            x = graph.add_node("Add", x, y) if is_residual else y
            width = channel_count
    x = add_relu6(add_conv(x, (1280, width, 1, 1)))
    x = graph.add_node("Flatten", graph.add_node("GlobalAveragePool", x))
    graph.add_node("Gemm", x, graph.add_filters((1000, 1280)), graph.add_normal_weights([1000]), transB=1)
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])
    return graph.build_model("mobilenet_v2", [image], [1, 1000])


class BertBuilder(GraphBuilder):
    """Adds the layers of a BERT encoder."""

    def add_dense(self, x: str, input_width: int = BERT_WIDTH, output_width: int = BERT_WIDTH) -> str:
        weights = self.add_normal_weights((input_width, output_width), input_width**-0.5)
        product = self.add_node("MatMul", x, weights)
        return self.add_node("Add", product, self.add_normal_weights([output_width]))

    def add_normalized_sum(self, x: str, y: str) -> str:
        total = self.add_node("Add", x, y)
        scale = self.add_positive_weights([BERT_WIDTH])
        bias = self.add_normal_weights([BERT_WIDTH])
        return self.add_node("LayerNormalization", total, scale, bias)

    def add_head_projection(self, x: str, perm: list[int]) -> str:
        projection = self.add_dense(x)
        heads = self.add_node(
            "Reshape", projection, self.add_integers(0, 0, BERT_HEAD_COUNT, BERT_HEAD_WIDTH)
        )
        return self.add_node("Transpose", heads, perm=perm)

    def add_gelu(self, x: str) -> str:
        erf = self.add_node("Erf", self.add_node("Div", x, self.add_constant(math.sqrt(2))))
        half = self.add_node("Mul", x, self.add_constant(0.5))
        return self.add_node("Mul", half, self.add_node("Add", erf, self.add_constant(1)))

    def add_embeddings(self, token_ids: str) -> str:
        length = self.add_node("Gather", self.add_node("Shape", token_ids), self.add_constant(1, "int64"))
        end = self.add_node("Unsqueeze", length, self.add_integers(0))
        position_table = self.add_normal_weights((BERT_MAX_TOKENS, BERT_WIDTH), 1)
        positions = self.add_node("Slice", position_table, self.add_integers(0), end, self.add_integers(0))
        token_table = self.add_normal_weights((BERT_VOCABULARY_SIZE, BERT_WIDTH), 1)
        return self.add_normalized_sum(self.add_node("Gather", token_table, token_ids), positions)

    def add_mask_penalty(self, mask: str) -> str:
        """Only zero masks a token, so that any generated integers make a valid mask."""
        is_masked = self.add_node("Equal", mask, self.add_integers(0))
        indicator = self.add_node("Cast", is_masked, to=TensorProto.FLOAT)
        penalty = self.add_node("Mul", indicator, self.add_constant(-10000))
        return self.add_node("Unsqueeze", penalty, self.add_integers(1, 2))

    def add_attention(self, x: str, penalty: str) -> str:
        queries = self.add_head_projection(x, [0, 2, 1, 3])
        keys = self.add_head_projection(x, [0, 2, 3, 1])
        scores = self.add_node("MatMul", queries, keys)
        scaled_scores = self.add_node("Div", scores, self.add_constant(math.sqrt(BERT_HEAD_WIDTH)))
        probabilities = self.add_node("Softmax", self.add_node("Add", scaled_scores, penalty))
        values = self.add_head_projection(x, [0, 2, 1, 3])
        context = self.add_node(
            "Transpose", self.add_node("MatMul", probabilities, values), perm=[0, 2, 1, 3]
        )
        return self.add_dense(self.add_node("Reshape", context, self.add_integers(0, 0, BERT_WIDTH)))

    def add_feed_forward(self, x: str) -> str:
        hidden = self.add_gelu(self.add_dense(x, output_width=4 * BERT_WIDTH))
        return self.add_dense(hidden, input_width=4 * BERT_WIDTH)


def build_bert_tiny() -> onnx.ModelProto:
    """Return a small BERT encoder, for any batch size and up to BERT_MAX_TOKENS tokens."""
    graph = BertBuilder()
    x = graph.add_embeddings("input_ids")
    penalty = graph.add_mask_penalty("attention_mask")
    for _ in range(BERT_LAYER_COUNT):
        x = graph.add_normalized_sum(x, graph.add_attention(x, penalty))
        x = graph.add_normalized_sum(x, graph.add_feed_forward(x))
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "sequence"])
        for name in ("input_ids", "attention_mask")
    ]
    return graph.build_model("bert_tiny", inputs, ["batch", "sequence", BERT_WIDTH])


def main(output_directory: Path) -> None:
    for name in LIGHT_MODELS:
        onnx.save(build_light_model(name), output_directory / f"{name}.onnx")
    for model in build_mobilenet_v2(), build_bert_tiny():
        onnx.save(model, output_directory / f"{model.graph.name}.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
