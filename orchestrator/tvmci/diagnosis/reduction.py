"""`reduce`: shrinks a failing ONNX model to the fewest nodes that fail in the same way."""

import asyncio
import json
import logging
from dataclasses import dataclass, replace

from tvmci.analysis.causes import get_failure_symptom
from tvmci.analysis.graph_reduction import NodeIndices, find_minimal_subgraph
from tvmci.common.text import format_count
from tvmci.diagnosis.rerunner import JobRerunner, get_build_task
from tvmci.execution.workload_runner import FinishedJob
from tvmci.model.diagnosis import OutputFiles, Reduction
from tvmci.model.job import Workload
from tvmci.model.result import COMPLETED_STATUSES, Result
from tvmci.model.side import BySide
from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.build_tasks import BuildRequest, BuildResponse
from tvmci_worker.protocol.diagnosis_tasks import (
    EvaluateIntermediatesRequest,
    ExtractSubgraphRequest,
    GraphNode,
)
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.input_tasks import ReferenceEngine
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import Task
from tvmci_worker.protocol.workload import DataSetFiles

_MAX_BATCH_SIZE = 3  # a wider search takes more compilations than it saves time
_MAX_SUSPECT_COUNT = 3
_MODEL_FILE_NAME = "model.onnx"
_DATA_SET_NAME = "test_data_set_0"
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReducedModel:
    """`rerunner` has the reduced model as its workload, and `finished` is how that ran."""

    rerunner: JobRerunner
    finished: BySide[FinishedJob]
    reduction: Reduction

    def list_files(self) -> OutputFiles:
        """Return the model as an ONNX test case, with the job's own tolerances if it has any."""
        job = self.rerunner.jobs.head
        blob_digests = {name.partition("/")[2]: digest for name, digest in job.workload.digests.items()}
        tolerances = {"rtol": job.settings.rtol, "atol": job.settings.atol}
        given_tolerances = {key: value for key, value in tolerances.items() if value is not None}
        texts = {"data.json": json.dumps(given_tolerances) + "\n"} if given_tolerances else {}
        return OutputFiles(blob_digests, texts)


@dataclass(frozen=True)
class _EvaluatedGraph:
    """The model's nodes, and the blob with the reference's value for each tensor between them."""

    nodes: list[GraphNode]
    value_blobs: dict[str, str]


@dataclass(frozen=True)
class _SubgraphRun:
    rerunner: JobRerunner
    finished: BySide[FinishedJob]


async def reduce_model(rerunner: JobRerunner, finished: BySide[FinishedJob]) -> ReducedModel:
    """Reduce the ONNX model whose head side failed in `finished`.

    If the base passes the whole model, it must pass the reduced one too. Raises `UsageError` if the model
    cannot be evaluated, or if no subgraph fails as the whole does.
    """
    result = finished.head.result
    build_task = get_build_task(finished.head.record)
    if build_task is None:
        raise UsageError(f"the model is {result.status}: {result.message}")
    if finished.base and finished.base.result.status not in COMPLETED_STATUSES:
        rerunner = rerunner.with_head_only()
    graph = await _evaluate_graph(rerunner, finished.head, build_task)
    return await _Reducer(rerunner, build_task, graph, result).reduce_graph()


async def _evaluate_graph(
    rerunner: JobRerunner, finished: FinishedJob, build_task: Task[BuildResponse]
) -> _EvaluatedGraph:
    """Use the first engine that runs the model. If none does, only the model's inputs are known."""
    values = await rerunner.find_values(finished.record)
    input_blobs = {blob_names.INPUTS: values.value_blobs[blob_names.INPUTS]}
    message = ""
    for engine in (*ReferenceEngine, None):
        request = EvaluateIntermediatesRequest(
            workload=build_task.get_request(BuildRequest).workload,
            data_set_index=finished.result.data_set_index or 0,
            engine=engine,
        )
        outcome = await rerunner.run_without_tvm(request, build_task, input_blobs)
        if outcome.failure is None:
            return _EvaluatedGraph(outcome.get_response().nodes, outcome.blobs)
        message = outcome.failure.message
    raise UsageError(f"cannot take the model apart: {message}")


class _Reducer:
    """Runs subgraphs of `graph` as jobs, in search of the smallest that fails as `original_result` did."""

    def __init__(
        self,
        rerunner: JobRerunner,
        build_task: Task[BuildResponse],
        graph: _EvaluatedGraph,
        original_result: Result,
    ) -> None:
        self._rerunner = rerunner
        self._build_task = build_task
        self._graph = graph
        self._original_result = original_result
        self._compilation_count = 0
        self._smallest_node_count = len(graph.nodes)
        self._fails_by_subgraph: dict[NodeIndices, bool] = {}

    async def reduce_graph(self) -> ReducedModel:
        nodes = self._graph.nodes
        indices = await find_minimal_subgraph(
            [node.parent_indexes for node in nodes],
            await self._find_suspects(),
            self._check_candidates,
            min(self._rerunner.context.executor.slot_count, _MAX_BATCH_SIZE),
        )
        final_run = await self._run_subgraph(self._rerunner, indices, as_test_case=True)
        if final_run is None or not self._fails_like_original(final_run):
            raise UsageError(
                "no part of the model fails as the whole did, with the reference's own values; "
                "the failure may come and go, or the stored outputs may differ from the reference's"
            )
        result = final_run.finished.head.result
        reduction = Reduction(
            original_node_count=len(nodes),
            nodes=[_format_node(nodes[index]) for index in indices],
            compilation_count=self._compilation_count,
            status=result.status.value,
            message=result.message,
        )
        return ReducedModel(final_run.rerunner, final_run.finished, reduction)

    async def _find_suspects(self) -> list[int]:
        """Return the first nodes with a wrong output. Exposing every value finds them in one build."""
        nodes = self._graph.nodes
        if self._original_result.status is not Status.MISMATCH or len(nodes) == 1:
            return []
        all_indices = tuple(range(len(nodes)))
        run = await self._run_subgraph(
            self._rerunner.with_head_only(), all_indices, expose_intermediates=True
        )
        if run is None:
            return []
        # A mismatch names an ONNX model's output in this form.
        producers = {f"output {name!r}": index for index, node in enumerate(nodes) for name in node.outputs}
        wrong_outputs = [mismatch["output"] for mismatch in run.finished.head.result.mismatches]
        suspects = dict.fromkeys(producers[output] for output in wrong_outputs if output in producers)
        return list(suspects)[:_MAX_SUSPECT_COUNT]

    async def _check_candidates(self, candidates: list[NodeIndices]) -> list[bool]:
        """Return whether each of `candidates` fails like the original. New ones run concurrently."""
        untried = [indices for indices in candidates if indices not in self._fails_by_subgraph]
        runs = await asyncio.gather(*(self._run_subgraph(self._rerunner, indices) for indices in untried))
        for indices, run in zip(untried, runs, strict=True):
            fails = run is not None and self._fails_like_original(run)
            self._fails_by_subgraph[indices] = fails
            if fails and len(indices) < self._smallest_node_count:
                self._smallest_node_count = len(indices)
                original_size = format_count(len(self._graph.nodes), "node")
                _logger.warning("It fails with %s of %s", f"{len(indices):,}", original_size)
        return [self._fails_by_subgraph[indices] for indices in candidates]

    def _fails_like_original(self, run: _SubgraphRun) -> bool:
        base = run.finished.base
        if base and base.result.status not in COMPLETED_STATUSES:
            return False
        return get_failure_symptom(run.finished.head.result) == get_failure_symptom(self._original_result)

    async def _run_subgraph(
        self,
        rerunner: JobRerunner,
        indices: NodeIndices,
        *,
        expose_intermediates: bool = False,
        as_test_case: bool = False,
    ) -> _SubgraphRun | None:
        """Run the nodes at `indices` as a model. Return None if the graph cannot be cut there."""
        request = ExtractSubgraphRequest(
            workload=self._build_task.get_request(BuildRequest).workload,
            node_indexes=list(indices),
            expose_intermediates=expose_intermediates,
            as_test_case=as_test_case,
        )
        outcome = await rerunner.run_without_tvm(request, self._build_task, self._graph.value_blobs)
        if outcome.failure:
            return None
        workload = _create_workload(
            rerunner.jobs.head.workload.name, outcome.blobs, as_test_case=as_test_case
        )
        rerunner = rerunner.with_jobs(lambda job: replace(job, workload=workload))
        finished = await rerunner.run_jobs()
        self._compilation_count += len(finished)
        return _SubgraphRun(rerunner, finished)


def _create_workload(name: str, blobs: dict[str, str], *, as_test_case: bool) -> Workload:
    """Make a workload of the `blobs` that `extract_subgraph` wrote."""
    value_blobs = dict(blobs)
    digests = {blob_names.WORKLOAD_PREFIX + _MODEL_FILE_NAME: value_blobs.pop(blob_names.SUBGRAPH_MODEL)}
    data_sets = []
    if as_test_case:
        inputs = [f"{_DATA_SET_NAME}/{name}" for name in value_blobs if name.startswith("input")]
        outputs = [f"{_DATA_SET_NAME}/{name}" for name in value_blobs if name.startswith("output")]
        data_sets.append(DataSetFiles(_DATA_SET_NAME, inputs, outputs))
        for file_name, digest in value_blobs.items():
            digests[f"{blob_names.DATA_PREFIX}{_DATA_SET_NAME}/{file_name}"] = digest
    else:
        digests.update(value_blobs)
    return Workload(
        name=name, kind="onnx", main_path=_MODEL_FILE_NAME, digests=digests, paths={}, data_sets=data_sets
    )


def _format_node(node: GraphNode) -> str:
    """Format a node's operator with its name or, if it has none, its outputs."""
    if node.name:
        return f"{node.operator} {node.name!r}"
    return f"{node.operator} -> {', '.join(node.outputs)}"
