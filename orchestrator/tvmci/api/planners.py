"""Turns validated options into a `Planner`."""

from tvmci.api.job_options import JobOptions, get_repeat_args
from tvmci.backends.backend import Backend
from tvmci.model.comparison import ComparisonSpec
from tvmci.planning.planner import Planner
from tvmci.planning.pytest_project import PytestOptions
from tvmci.planning.request import PlanRequest, ToolchainOptions, WorkloadOverrides
from tvmci_worker.protocol.credentials import strip_credentials


def create_planner(
    options: JobOptions,
    backend: Backend,
    *,
    repeat_args: list[str],
    comparison: ComparisonSpec | None = None,
    pytest_options: PytestOptions | None = None,
) -> Planner:
    """Create the planner of a run on `backend`.

    `repeat_args` follow `tvmci` in the command that repeats one job. With `pytest_options`, the run has
    only tests.
    """
    inputs_path = options.inputs_path
    overrides = WorkloadOverrides(
        dims=options.sizes_by_dim or None,
        inputs_path=str(inputs_path.absolute()) if inputs_path else None,
        should_measure=None if options.should_measure else False,
        memory_bytes=options.memory_bytes,
        worker_memory_bytes=options.worker_memory_bytes,
        worker_labels=options.worker_labels or None,
        rtol=options.rtol,
        atol=options.atol,
        thread_count=options.thread_count,
        timeout_s=options.timeout_s,
    )
    toolchain_options = ToolchainOptions(
        spec=options.toolchain,
        isolation=options.isolation,
        base_image=options.base_image,
        use_cuda=options.use_cuda,
        env=options.env,
        packages=options.packages,
        cluster_isolation=backend.get_cluster_isolation(),
    )
    request = PlanRequest(
        paths=options.paths,
        targets=options.targets,
        pipelines=options.pipelines,
        pattern=options.pattern,
        is_build_only=options.is_build_only,
        use_cache=options.use_cache,
        toolchain=toolchain_options,
        known_failures_path=options.known_failures_path,
        overrides=overrides,
        label=options.label,
        comparison=comparison,
        repeat_command=["tvmci", *map(strip_credentials, repeat_args)],
        pytest_options=pytest_options or create_pytest_options(options),
        is_tests_only=pytest_options is not None,
    )
    return Planner(request)


def create_pytest_options(options: JobOptions) -> PytestOptions:
    """Return the part of `options` that applies to a suite's tests too."""
    suite_paths = [path for path in options.paths if path.endswith(".toml")]
    repeated_options = JobOptions(
        paths=suite_paths[:1],
        packages=options.packages,
        timeout_s=options.timeout_s,
        memory=options.memory,
        isolation=options.isolation,
        base_image=options.base_image,
        use_cuda=options.use_cuda,
        env=options.env,
        worker_labels=options.worker_labels,
    )
    return PytestOptions(
        timeout_s=options.timeout_s,
        memory_bytes=options.memory_bytes,
        worker_labels=options.worker_labels or None,
        repeat_args=get_repeat_args(repeated_options),
    )
