"""The `evaluate_intermediates` task: lists an ONNX model's nodes, and computes every tensor without TVM."""

from __future__ import annotations

import numpy as np
import onnx

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.diagnosis_tasks import (
    EvaluateIntermediatesRequest,
    EvaluateIntermediatesResponse,
    GraphNode,
)
from tvmci_worker.protocol.input_tasks import ReferenceEngine
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import blame
from tvmci_worker.runner.values import load_value, normalize_value, save_value
from tvmci_worker.runner.workloads import onnx_model
from tvmci_worker.runner.workloads.onnx_reference import create_onnxruntime_session, to_feed_value


def run_task(request: EvaluateIntermediatesRequest, context: TaskContext) -> EvaluateIntermediatesResponse:
    """Write the blob `values`, which is a pair: the tensors' names, and the tensors."""
    model = onnx_model.load_model(onnx_model.get_model_path(context, request.workload))
    inputs = load_value(context.blobs[blob_names.INPUTS])[request.data_set_index]
    input_names = [info.name for info in onnx_model.list_inputs(model)]
    values = dict(zip(input_names, map(to_feed_value, inputs), strict=True))
    nodes = _describe_nodes(model.graph)
    with blame(Status.ERROR):
        if request.engine is ReferenceEngine.ONNXRUNTIME:
            values.update(_evaluate_with_onnxruntime(model, values))
        elif request.engine is ReferenceEngine.EVALUATOR:
            from onnx.reference import ReferenceEvaluator

            values.update(ReferenceEvaluator(model).run(None, values, intermediate=True))
    tensors = {name: value for name, value in values.items() if isinstance(value, np.ndarray | np.generic)}
    names_and_tensors = (tuple(tensors), normalize_value(list(tensors.values())))
    save_value(names_and_tensors, context.add_output(blob_names.INTERMEDIATE_VALUES))
    return EvaluateIntermediatesResponse(nodes)


def _describe_nodes(graph: onnx.GraphProto) -> list[GraphNode]:
    producer_indexes = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    nodes = []
    for node in graph.node:
        input_names = onnx_model.list_node_inputs(node)
        parent_indexes = {producer_indexes[name] for name in input_names if name in producer_indexes}
        outputs = [name for name in node.output if name]  # an omitted optional output has an empty name
        nodes.append(
            GraphNode(
                operator=node.op_type, name=node.name, outputs=outputs, parent_indexes=sorted(parent_indexes)
            )
        )
    return nodes


def _evaluate_with_onnxruntime(model: onnx.ModelProto, feeds: dict[str, object]) -> dict[str, object]:
    """Return each node's outputs by name. This adds them all to the outputs of `model`."""
    graph = model.graph
    names = list(dict.fromkeys(name for node in graph.node for name in node.output if name))
    declared_outputs = {info.name for info in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared_outputs)
    outputs = create_onnxruntime_session(model.SerializeToString()).run(names, feeds)
    return dict(zip(names, outputs, strict=True))
