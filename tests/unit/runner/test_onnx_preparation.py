"""The tasks `prepare` and `reference` on ONNX workloads, which need neither TVM nor a sandbox."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.planning import plan_jobs
from tests.support.samples import NEGATION_GRAPH, save_case, save_model, write_file
from tvmci_worker.protocol.input_tasks import PrepareRequest, ReferenceEngine, ReferenceRequest
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.workload import WorkloadDescription, WorkloadKind
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import TaskFailedError
from tvmci_worker.runner.tasks import prepare, reference
from tvmci_worker.runner.values import load_value

ONES = np.ones(4, "float32")
SUM_GRAPH = "(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"
MODEL = WorkloadDescription(kind=WorkloadKind.ONNX, main="model.onnx", files=["model.onnx"])


def create_context(blobs):
    scratch_directory = Path("../scratch").absolute()
    scratch_directory.mkdir(exist_ok=True)
    return TaskContext(blobs=blobs, scratch_directory=scratch_directory)


def run_prepare(*paths):
    """Prepare the only workload of `paths`, and return the response and the output blobs' values."""
    [job] = plan_jobs(*paths)
    context = create_context(job.workload.paths)
    response = prepare.run_task(PrepareRequest(workload=MODEL, data_sets=job.workload.data_sets), context)
    return response, {name: load_value(path) for name, path in context.output_paths.items()}


def run_reference(engine):
    blobs = {"workload/model.onnx": "model.onnx", "inputs": "../scratch/inputs"}
    context = create_context(blobs)
    reference.run_task(ReferenceRequest(workload=MODEL, engine=engine), context)
    return load_value(context.output_paths["expected"])


def test_a_test_case_gives_the_inputs_and_outputs_of_each_data_set():
    save_case("case", NEGATION_GRAPH, ([ONES], [-ONES]), ([2 * ONES], [-2 * ONES]))

    response, blobs = run_prepare("case")

    np.testing.assert_equal(blobs, {"inputs": ((ONES,), (2 * ONES,)), "expected": ((-ONES,), (-2 * ONES,))})
    assert (response.operators, response.output_names) == (["Neg"], ["y"])
    assert (response.is_static, response.has_generated_inputs) == (True, False)


def test_inputs_that_the_user_does_not_give_are_generated():
    save_model("model.onnx", SUM_GRAPH)
    np.savez("inputs.npz", b=ONES)
    write_file("tvmci.toml", 'workloads = [{ path = "model.onnx", inputs = "inputs.npz" }]')

    response, blobs = run_prepare()

    [(generated, supplied)] = blobs["inputs"]
    assert generated.shape == (4,)
    np.testing.assert_equal(supplied, ONES)
    assert "expected" not in blobs
    assert (response.has_generated_inputs, response.unsized_dims, response.is_static) == (True, ["n"], False)


@pytest.mark.parametrize(
    ("data_sets", "message"),
    [
        ([([ONES], [])], "test_data_set_0 has 1 input files, and the model has 2 inputs"),
        ([([ONES, ONES], [ONES]), ([ONES, ONES], [])], "some data sets have outputs and some do not"),
        ([([ONES, np.ones(4)], [])], "input 'b' is float64, and the model declares float32"),
        ([([ONES, ONES[:3]], [])], "input 'b' has shape [3], and the model declares [4]"),
        ([([ONES, ONES], [ONES[None]])], "stored output 'y' has shape [1, 4], and the model declares [n]"),
    ],
)
def test_data_that_contradicts_the_model_is_invalid(data_sets, message):
    save_case("case", SUM_GRAPH, *data_sets)
    with pytest.raises(TaskFailedError) as raised:
        run_prepare("case")
    assert (raised.value.status, str(raised.value)) == (Status.INVALID, message)


@pytest.mark.parametrize(
    ("ratio", "is_training", "expected_operator"),
    [(0.5, True, "Dropout"), (0.5, False, None), (0, True, None)],
)
def test_dropout_is_random_only_while_it_drops_elements(ratio, is_training, expected_operator):
    graph = "(float[4] x) => (float[4] y) { y = Dropout(x, r, t) }"
    save_model("model.onnx", graph, r=np.array(ratio, "float32"), t=np.array(is_training))
    response, _ = run_prepare("model.onnx")
    assert response.random_operator == expected_operator


@pytest.mark.parametrize("engine", ReferenceEngine)
def test_each_engine_computes_the_expected_outputs(engine):
    save_model("model.onnx")
    _, blobs = run_prepare("model.onnx")
    [(argument,)] = blobs["inputs"]
    np.testing.assert_equal(run_reference(engine), ((-argument,),))


def test_onnxruntime_reports_that_it_rejects_the_inputs():
    graph = "(float[4] x) => (float[1] y) { y = Gather(x, i) }"
    save_model("model.onnx", graph, i=np.array([9]))
    run_prepare("model.onnx")
    with pytest.raises(TaskFailedError) as raised:
        run_reference(ReferenceEngine.ONNXRUNTIME)
    assert raised.value.inputs_rejected
