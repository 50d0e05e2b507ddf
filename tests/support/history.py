"""Nights with real git, analysis and storage. Only the jobs' outcomes are simulated."""

import asyncio
import math
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tvmci.analysis.night_context import BUILD_THRESHOLD
from tvmci.analysis.pairs import ResultPair, pair_results
from tvmci.analysis.verdicts import get_status_verdict, list_dropped_kernels
from tvmci.common.clock import Stopwatch
from tvmci.execution.context import ExecutionContext
from tvmci.model.comparison import Change, Comparison, ComparisonKind, ComparisonSpec, Verdict
from tvmci.model.job import JobKey, JobSettings, Pipeline, TargetMap, Workload, WorkloadJob
from tvmci.model.nightly import NightlyOptions
from tvmci.model.result import BASE_REFERENCE, COMPLETED_STATUSES, Latency, Result
from tvmci.model.run import Plan, RunKind
from tvmci.model.side import BySide, Side
from tvmci.model.toolchain import ToolchainInfo, ToolchainSpec
from tvmci.nightly.night_runner import ComparisonRun
from tvmci.nightly.workflow import run_track
from tvmci.store.database import Database
from tvmci.store.run_writer import RunWriter, create_run
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.resources import Inventory, Limits, ResourceRequest
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.toolchain import InstallSpec

WORKER = Inventory(
    name="w", arch="x86_64", cpu_model="cpu", cpu_features=[], cores=[[0]], memory_bytes=1 << 30, gpus=[]
)
OPTIONS = NightlyOptions(
    track="main",
    backfill_count=0,
    revisions=[],
    interval_s=86_400,
    threshold=0.015,
    budget_s=None,
    measures_all_builds=False,
    repeat_args=["suite"],
    timing_args=[],
    webhook=None,
)
_SETTINGS = JobSettings(limits=Limits(timeout_s=1, memory_bytes=1))
_PIPELINE = Pipeline("default")
_FIRST_COMMIT_TIME_S = 1_760_000_000
_SAMPLE_COUNT = 9


@dataclass(frozen=True)
class JobBehavior:
    """How one job behaves in one night. `latency` and `peak_memory` are multiples of a usual value."""

    status: str = "pass"
    cause: str = "wrong"  # if it fails
    latency: float = 1
    machine_slowdown: float = 1  # shows in the samples, and cancels out in pairs
    is_noisy: bool = False  # makes its latency's comparison inconclusive
    compile_s: float = 1
    peak_memory: float = 1
    error: float = 1e-7
    reference: str = "stored"  # empty if nothing can check it
    kernels: dict = field(default_factory=dict)
    outputs: int = 0  # without a reference, the sides agree if this is equal


@dataclass(frozen=True)
class SimulatedRun:
    """A stored run that `writer` still holds, and its `results`, which are not yet saved."""

    writer: RunWriter
    jobs: list[WorkloadJob]
    results: list[Result]
    toolchains: BySide[ToolchainInfo]

    def save_results(self, selection=slice(None)):
        batch = list(zip(self.jobs, self.results, strict=True))
        toolchains = {(toolchain.name, WORKER.name): toolchain for toolchain in self.toolchains}
        return self.writer.save_results(batch[selection], toolchains, {WORKER.name: WORKER})


async def _skip_diagnosis(command, result_id):
    pass


@dataclass
class SimulatedTrack:
    """A git repository with one commit a night, and the `NightRunner` and executor of its track.

    Attributes:
        get_behavior: Maps (night, workload, target, request) to a `JobBehavior`, or to None if the suite
            lacks the job that night.
        get_fault: Maps (night, request) to an exception that the request raises, or to None.
        commits: The hash of each night's commit, by its position, which starts at 1.
        requests: Each (night, request) that has run.
        removed_commits: All those whose toolchains the nightly has asked to remove.
    """

    database: Database
    get_behavior: Callable
    workloads: list = field(default_factory=lambda: ["a", "b", "c"])
    targets: list = field(default_factory=lambda: ["llvm"])
    night_count: int = 40
    options: NightlyOptions = OPTIONS
    unbuildable_nights: tuple = ()
    get_fault: Callable = lambda night, request: None
    diagnose_result: Callable = _skip_diagnosis
    requests: list = field(default_factory=list)
    removed_commits: set = field(default_factory=set)

    def __post_init__(self):
        self.repository = Path("history").absolute()
        self.commits = ["", *_create_repository(self.repository, self.night_count)]

    def run_nightly(self, *nights, **option_changes):
        """Call the nightly once, for `nights` or else for the newest, and return its report."""
        revisions = [self.commits[night] for night in nights]
        options = replace(self.options, revisions=revisions, **option_changes)
        install_spec = InstallSpec(
            name="git:history@main", kind="git", source=str(self.repository), revision="main"
        )
        context = ExecutionContext(executor=self, open_database=lambda: self.database)
        return asyncio.run(run_track(context, options, install_spec, self))

    async def remove_toolchains(self, commits):
        self.removed_commits.update(commits)

    async def verify_revision(self, revision):
        if revision.position in self.unbuildable_nights:
            raise InfrastructureError("the build failed")

    async def run_comparison(self, request, base, head):
        await self.verify_revision(base or head)
        if error := self.get_fault(head.position, request):
            raise error
        revisions = [(revision.position, revision.name) for revision in BySide(base=base, head=head)]
        run = self.store_run(request, revisions)
        with run.writer:
            run.save_results()
        if base is None:
            return ComparisonRun(
                run.writer.run_id, [ResultPair(base=result, head=result) for result in run.results]
            )
        return ComparisonRun(run.writer.run_id, list(pair_results(run.results)))

    def store_run(self, request, revisions):
        """Store the run for `request`. `revisions` has a (night, name) for the base, if any, and the head."""
        nights = BySide.from_sequence([night for night, _ in revisions])
        names = BySide.from_sequence([name for _, name in revisions])
        self.requests.append((nights.head, request))
        jobs = _create_jobs(self._list_keys(nights.head, request), names.sides)
        toolchains = names.map_values(_create_toolchain_info)
        specs = names.map_values(lambda name: ToolchainSpec(InstallSpec(name=name, kind="python", source="")))
        plan = self._create_plan(request, names, jobs)
        writer = create_run(self.database, plan, specs, toolchains, Stopwatch.start())
        results = []
        for sides in jobs:
            results.extend(self._simulate_job(writer.run_id, sides, nights, names, request))
        return SimulatedRun(writer, [job for sides in jobs for job in sides], results, toolchains)

    def _list_keys(self, night, request):
        keys = [
            JobKey(workload, target, _PIPELINE.name) for workload in self.workloads for target in self.targets
        ]
        if request.keys is not None:
            keys = [key for key in keys if key in request.keys]
        return [key for key in keys if self.get_behavior(night, key.workload, key.target, request)]

    def _create_plan(self, request, names, jobs):
        comparison = None
        if names.base:
            comparison = ComparisonSpec(
                kind=ComparisonKind.TOOLCHAIN,
                base=names.base,
                head=names.head,
                threshold=OPTIONS.threshold,
                measures_builds=request.measures_builds,
            )
        return Plan(
            title="suite",
            jobs=jobs,
            target_names={target: target for target in self.targets},
            known_failures_path="",
            kind=RunKind.NIGHT if request.keys is None else RunKind.FOLLOW_UP,
            label="night: simulated",
            comparison=comparison,
            repeat_command=["tvmci", "compare" if comparison else "run", *names],
        )

    def _simulate_job(self, run_id, sides, nights, names, request):
        """Return the result of each of the job's `sides`."""
        key = sides.head.key
        behaviors = nights.map_values(
            lambda night: self.get_behavior(night, key.workload, key.target, request) or JobBehavior()
        )
        head = _create_result(run_id, sides.head, names.head, behaviors.head)
        if sides.base is None:
            return [head]
        base = _create_result(run_id, sides.base, names.base, behaviors.base)
        return [base, _compare_with_base(base, head, behaviors, request.measures_builds)]


def _create_repository(path, commit_count):
    """Create a repository with commits a day apart, and return their hashes in order."""
    commands = "".join(
        "commit refs/heads/main\n"
        f"committer t <t@example.org> {_FIRST_COMMIT_TIME_S + night * 86_400} +0000\n"
        f"data <<.\nChange {night}\n.\n"
        for night in range(1, commit_count + 1)
    )
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main", path], check=True)
    subprocess.run(
        ["git", "fast-import", "--quiet", "--force"], input=commands, text=True, cwd=path, check=True
    )
    return subprocess.check_output(["git", "rev-list", "--reverse", "main"], cwd=path, text=True).split()


def _create_toolchain_info(commit):
    return ToolchainInfo(
        name=commit, version="0.28.dev0", code_digest=commit, python_version="3.11", lock={}, commit=commit
    )


def _create_jobs(keys, sides):
    jobs = []
    for index, key in enumerate(keys):
        number = index * len(sides) + 1
        job = WorkloadJob(
            number=number,
            workload=Workload(name=key.workload, kind="onnx", main_path="m", digests={}, paths={}),
            target=TargetMap(
                text=key.target, definition={}, is_build_only=False, resources=ResourceRequest()
            ),
            pipeline=_PIPELINE,
            settings=_SETTINGS,
        )
        if Side.BASE in sides:
            base = replace(job, side=Side.BASE, peer_number=number + 1)
            head = replace(job, number=number + 1, side=Side.HEAD, peer_number=number)
            jobs.append(BySide(base=base, head=head))
        else:
            jobs.append(BySide(head=job))
    return jobs


def _create_result(run_id, job, toolchain, behavior):
    status = Status(behavior.status)
    if status is Status.PASS and not behavior.reference:
        status = Status.UNCHECKED
    result = Result(
        run_id=run_id,
        job_number=job.number,
        key=job.key,
        toolchain=toolchain,
        status=status,
        side=job.side,
        peer_number=job.peer_number,
        worker=WORKER.name,
        phases_s={"import": 0.1, "compile": behavior.compile_s, "run": 0.02},
        peak_bytes=int(2e8 * behavior.peak_memory),
        operators=["Add", f"Op{len(job.workload.name)}"],
        artifact="0" * 64,
        kernels=behavior.kernels,
    )
    if status not in COMPLETED_STATUSES:
        return replace(
            result, phase=Phase.CHECK, cause=behavior.cause, message=behavior.cause, log=behavior.cause
        )
    typical_s = 1e-3 * behavior.latency * behavior.machine_slowdown
    samples_s = [typical_s * (1 + math.sin(index) / 50) for index in range(_SAMPLE_COUNT)]
    latency = Latency(samples_s, {"threads": 1})
    return replace(result, max_abs_error=behavior.error, max_rel_error=behavior.error, latency=latency)


def _compare_with_base(base, head, behaviors, measures_builds):
    """Return `head` with its comparison."""
    before = behaviors.base
    after = behaviors.head
    if head.status is Status.UNCHECKED:
        status = Status.PASS if before.outputs == after.outputs else Status.MISMATCH
        head = replace(head, status=status, reference=BASE_REFERENCE)
    if verdict := get_status_verdict(base.status, head.status):
        change = Change(verdict)
    else:
        change = _create_change(after.latency / before.latency, OPTIONS.threshold, after.is_noisy)
    build_changes = {}
    if measures_builds:
        build_changes[Metric.COMPILE_TIME] = _create_change(
            after.compile_s / before.compile_s, BUILD_THRESHOLD
        )
        build_changes[Metric.PEAK_MEMORY] = _create_change(
            after.peak_memory / before.peak_memory, BUILD_THRESHOLD
        )
    is_detuned = bool(list_dropped_kernels(base, head))
    return replace(head, comparison=Comparison(change, build_changes=build_changes, is_detuned=is_detuned))


def _create_change(ratio, threshold, is_noisy=False):
    if is_noisy:
        verdict = Verdict.INCONCLUSIVE
    elif abs(ratio - 1) <= threshold:
        verdict = Verdict.SAME
    else:
        verdict = Verdict.SLOWER if ratio > 1 else Verdict.FASTER
    margin = 0.05 if is_noisy else 0.004
    return Change(
        verdict, ratio, (ratio - margin, ratio + margin), confidence=0.99, ratios=[ratio] * _SAMPLE_COUNT
    )
