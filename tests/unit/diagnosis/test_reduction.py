"""`reduce`, on a fake model that is a chain of nodes."""

import pytest

from tests.support.fake_executor import answer_build, create_settings
from tvmci.diagnosis.reduction import reduce_model
from tvmci_worker.protocol.diagnosis_tasks import EvaluateIntermediatesResponse, GraphNode
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.input_tasks import ReferenceEngine
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import EmptyResponse, TaskKind, TaskOutcome

NODE_COUNT = 40
COMPILE_ERROR = TaskFailure(Status.ERROR, "no kernel", Phase.COMPILE)


def answer_evaluation(task):
    """Only onnx's evaluator runs this model."""
    if task.request.engine is ReferenceEngine.ONNXRUNTIME:
        return TaskFailure(Status.ERROR, "no such operator")
    nodes = [
        GraphNode("Neg", f"n{index}", [f"v{index}"], [index - 1] if index else [])
        for index in range(NODE_COUNT)
    ]
    return EvaluateIntermediatesResponse(nodes)


def answer_extraction(task):
    """The digest of a subgraph lists its nodes."""
    value_names = ["input_0.pb", "output_0.pb"] if task.request.as_test_case else ["inputs", "expected"]
    blobs = {name: name for name in value_names}
    blobs["model"] = "nodes " + " ".join(map(str, task.request.node_indexes))
    return TaskOutcome(response=EmptyResponse(), blobs=blobs)


def get_nodes(build_task):
    digest = build_task.blobs["workload/model.onnx"]
    if not digest.startswith("nodes "):
        return set(range(NODE_COUNT))
    return {int(word) for word in digest.split()[1:]}


@pytest.fixture
def reduce_chain(executor, clock, create_rerunner):
    """Reduces a job whose build fails with `get_failure(task)`, unless that is None."""

    async def run_and_reduce(rerunner):
        return await reduce_model(rerunner, await rerunner.run_jobs())

    def reduce_with_failures(get_failure, **fields):
        executor.set_handler(TaskKind.EVALUATE_INTERMEDIATES, answer_evaluation)
        executor.set_handler(TaskKind.EXTRACT_SUBGRAPH, answer_extraction)
        executor.set_handler(TaskKind.BUILD, lambda task: get_failure(task) or answer_build(task))
        return clock.run(run_and_reduce(create_rerunner(**fields)))

    return reduce_with_failures


@pytest.mark.parametrize("faulty_nodes", [{0}, {17}, {39}, {20, 21}])
def test_exactly_the_faulty_nodes_remain(executor, reduce_chain, faulty_nodes):
    reduction = reduce_chain(
        lambda task: COMPILE_ERROR if faulty_nodes <= get_nodes(task) else None
    ).reduction
    assert reduction.nodes == [f"Neg 'n{index}'" for index in sorted(faulty_nodes)]
    assert (reduction.original_node_count, reduction.status) == (NODE_COUNT, "error")
    assert reduction.compilation_count == len(executor.list_tasks(TaskKind.BUILD)) - 1


def test_a_subgraph_that_fails_in_another_way_does_not_count(reduce_chain):
    def get_failure(task):
        if 30 in get_nodes(task):
            return COMPILE_ERROR
        return TaskFailure(Status.ERROR, "another problem", Phase.COMPILE)

    assert reduce_chain(get_failure).reduction.nodes == ["Neg 'n30'"]


def test_the_base_must_pass_the_reduced_model(reduce_chain):
    def get_failure(task):
        nodes = get_nodes(task)
        is_failing = len(nodes) == 1 if task.toolchain.name == "0.1.0" else 17 in nodes
        return COMPILE_ERROR if is_failing else None

    nodes = reduce_chain(get_failure, base="0.1.0").reduction.nodes
    assert len(nodes) == 2
    assert "Neg 'n17'" in nodes


def test_a_failure_that_no_subgraph_repeats_is_an_error(reduce_chain):
    with pytest.raises(UsageError, match="no part of the model fails"):
        reduce_chain(
            lambda task: COMPILE_ERROR if task.blobs["workload/model.onnx"] == "digest of model" else None
        )


def test_the_files_are_an_onnx_test_case_with_the_jobs_tolerances(reduce_chain):
    files = reduce_chain(lambda task: COMPILE_ERROR, settings=create_settings(rtol=0.1)).list_files()
    assert set(files.blob_digests) == {
        "model.onnx",
        "test_data_set_0/input_0.pb",
        "test_data_set_0/output_0.pb",
    }
    assert files.texts == {"data.json": '{"rtol": 0.1}\n'}
