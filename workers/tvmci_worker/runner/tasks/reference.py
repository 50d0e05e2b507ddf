"""Computes an ONNX workload's expected outputs without TVM."""

from __future__ import annotations

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.input_tasks import ReferenceEngine, ReferenceRequest
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import EmptyResponse
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import blame, classify_exception
from tvmci_worker.runner.values import load_value, normalize_value, save_value
from tvmci_worker.runner.workloads import onnx_model
from tvmci_worker.runner.workloads.onnx_reference import create_onnxruntime_session, to_feed_value


def run_task(request: ReferenceRequest, context: TaskContext) -> EmptyResponse:
    """Raises `TaskFailedError`: `unsupported` if the engine cannot load the model, `error` if a run fails."""
    context.reporter.enter_phase(Phase.CHECK)
    model_path = onnx_model.get_model_path(context, request.workload)
    uses_onnxruntime = request.engine is ReferenceEngine.ONNXRUNTIME
    # onnxruntime reads the weights from the file itself.
    model = onnx_model.load_model(model_path, with_external_data=not uses_onnxruntime)
    input_names = [info.name for info in onnx_model.list_inputs(model)]
    with blame(Status.UNSUPPORTED):
        if uses_onnxruntime:
            session = create_onnxruntime_session(model_path)
        else:
            from onnx.reference import ReferenceEvaluator

            session = ReferenceEvaluator(model)

    data_sets = load_value(context.blobs[blob_names.INPUTS])
    expected_values = []
    try:
        for arguments in data_sets:
            feeds = dict(zip(input_names, map(to_feed_value, arguments), strict=True))
            expected_values.append(normalize_value(session.run(None, feeds)))
    except Exception as error:
        failure = classify_exception(error, Status.ERROR)
        # onnxruntime's own exceptions are about the inputs. Others come from its binding, for a dtype.
        failure.inputs_rejected = type(error).__module__.startswith("onnxruntime")
        raise failure from error
    save_value(tuple(expected_values), context.add_output(blob_names.EXPECTED))
    return EmptyResponse()
