"""The state of a collected test, which the scheduler and the result tracker share."""

import math
from dataclasses import dataclass, field

from tvmci.model.pytest_project import TestHistory
from tvmci.model.result import Result


@dataclass(slots=True, eq=False, kw_only=True)
class TrackedTest:
    """One test on one toolchain."""

    node_id: str
    group: TestGroup = field(repr=False)
    history: TestHistory | None = None
    attempt_count: int = 0  # of the attempts that pytest reported an outcome for
    lost_attempt_count: int = 0  # of the attempts during which the session failed
    first_failure: Result | None = None  # while the test is being retried
    is_finished: bool = False  # it has its final result, or needs none; it may still run for its group
    kills_process: bool = False  # its last attempt ended the process that ran it


@dataclass(slots=True, eq=False)
class TestGroup:
    """Tests that must run in one process, in order, such as an `xdist_group`. Most groups have one test."""

    tests: list[TrackedTest] = field(default_factory=list)

    def add_test(self, node_id: str, history: TestHistory | None = None) -> TrackedTest:
        """Append a test to the group, and return it."""
        test = TrackedTest(node_id=node_id, group=self, history=history)
        self.tests.append(test)
        return test

    @property
    def file_path(self) -> str:
        """The file of the first test."""
        return get_file_path(self.tests[0].node_id)

    @property
    def has_history(self) -> bool:
        return self.tests[0].history is not None

    @property
    def known_duration_s(self) -> float:
        """The total duration of the tests that have a history."""
        return sum(test.history.duration_s for test in self.tests if test.history)

    @property
    def results_since_failure(self) -> float:
        """The number of results since any of the tests last failed. Infinite if none ever did."""
        counts = (test.history.results_since_failure for test in self.tests if test.history)
        return min((count for count in counts if count is not None), default=math.inf)

    @property
    def is_finished(self) -> bool:
        return all(test.is_finished for test in self.tests)

    def list_tests_to_run(self) -> list[TrackedTest]:
        """List the tests up to the last unfinished one.

        Finished tests run again, since later ones may depend on them, unless they kill their process.
        """
        end = len(self.tests)
        while end and self.tests[end - 1].is_finished:
            end -= 1
        return [test for test in self.tests[:end] if not (test.is_finished and test.kills_process)]


def get_file_path(node_id: str) -> str:
    """Return the part of `node_id` that names a file."""
    return node_id.partition("::")[0]
