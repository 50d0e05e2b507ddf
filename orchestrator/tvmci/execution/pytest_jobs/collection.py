"""What one session of pytest has collected."""

from collections.abc import Iterable

from tvmci_worker.protocol.pytest_session import CollectedTest, TestOutcome, make_unique_name


class Collection:
    """The tests of one session, and the collectors that failed or skipped themselves.

    Attributes:
        tests: By node id, in pytest's order. Use the key, which is unique, and not the value's `node_id`.
        collector_outcomes: By the node id of a file, a directory or a class.
    """

    def __init__(self) -> None:
        self.tests: dict[str, CollectedTest] = {}
        self.collector_outcomes: dict[str, TestOutcome] = {}
        self._node_ids: list[str] = []
        self._indices: dict[str, int] = {}

    def add_tests(self, tests: Iterable[CollectedTest]) -> None:
        """Append the next `tests` of the session."""
        for test in tests:
            # The host redacts secrets, which can make two node ids equal.
            node_id = make_unique_name(test.node_id, self.tests)
            self.tests[node_id] = test
            self._indices[node_id] = len(self._node_ids)
            self._node_ids.append(node_id)

    def get_node_id(self, index: int) -> str:
        """Return the test that the session refers to by `index`. Raises `IndexError` if there is none."""
        return self._node_ids[index]

    def find_index(self, node_id: str) -> int | None:
        """Return the index by which the session refers to a test, or None if it did not collect it."""
        return self._indices.get(node_id)

    def find_collector_outcome(self, node_id: str) -> TestOutcome | None:
        """Return the outcome of the collector that kept the test `node_id` from being collected, if any."""
        for collector_id, outcome in self.collector_outcomes.items():
            if f"{node_id}::".startswith((f"{collector_id}::", f"{collector_id}/")):
                return outcome
        if not self.tests:
            # A conftest.py that fails to import stops the whole collection.
            for collector_id, outcome in self.collector_outcomes.items():
                if collector_id.endswith("conftest.py"):
                    return outcome
        return None
