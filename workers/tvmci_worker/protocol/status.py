"""How a job ended, and in which phase. The values are stored in the database and appear in reports."""

from tvmci_worker.protocol.string_enum import StringEnum


class Status(StringEnum):
    """How a job or a task ended. docs/checking.md and docs/pytest.md define each value."""

    PASS = "pass"
    FAIL = "fail"
    MISMATCH = "mismatch"
    UNSUPPORTED = "unsupported"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    UNCHECKED = "unchecked"
    BUILT = "built"
    FLAKY = "flaky"
    SKIPPED = "skipped"
    XFAIL = "xfail"
    XPASS = "xpass"
    INVALID = "invalid"
    UNSCHEDULABLE = "unschedulable"
    LOST = "lost"
    CANCELLED = "cancelled"


class Phase(StringEnum):
    """A step of a workload's job (the first five) or of a pytest test (the last four)."""

    IMPORT = "import"
    COMPILE = "compile"
    RUN = "run"
    CHECK = "check"
    MEASURE = "measure"
    COLLECT = "collect"
    SETUP = "setup"
    CALL = "call"
    TEARDOWN = "teardown"


# The phases of a workload's job, in order. A result records the duration of each.
TIMED_PHASES = (Phase.IMPORT, Phase.COMPILE, Phase.RUN, Phase.CHECK, Phase.MEASURE)
