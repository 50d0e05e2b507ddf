"""A pytest suite, and each test's history over earlier runs."""

from dataclasses import dataclass

from tvmci_worker.protocol.json_codec import JsonObject


@dataclass(frozen=True, kw_only=True)
class PytestProject:
    """A pytest suite, and the settings that all its tests share."""

    name: str
    root: str  # pytest's rootdir
    cwd: str
    args: list[str]
    snapshot_digest: str | None  # a blob with a copy of `root`; without one, the tests run in `root` itself
    targets: JsonObject  # the suite file's [targets], for the plugin
    retry_count: int  # for a test that fails
    timeout_s: float
    memory_bytes: int  # 0 leaves the limit to the workers
    thread_count: int
    worker_labels: list[str]
    selection_digest: str  # equal for runs that ask for the same tests
    baseline_run_id: int | None  # the run that shows which tests are gone or newly skipped
    path_prefix: str  # from the directory of the request to `root`
    repeat_args: list[str]  # the flags that a command needs to repeat one test


@dataclass(frozen=True, slots=True)
class TestHistory:
    """One test's results in earlier runs, in summary."""

    duration_s: float  # of its last run
    result_count: int
    flaky_count: int
    results_since_failure: int | None  # None if it has never failed unexpectedly
