"""Synchronizes the two sandboxes of a paired measurement, so that they alternate on the same cores."""

from __future__ import annotations

import json
import os
import random
from collections.abc import Callable, Sequence
from typing import Any

from tvmci_worker.protocol.json_codec import encode_line
from tvmci_worker.protocol.pair_tasks import BASE_INDEX
from tvmci_worker.runner.measurement.rounds import SideValues
from tvmci_worker.runner.processes import write_all


class PeerExitedError(Exception):
    """The other side's task has failed. Its own outcome has the reason."""


class PairBarrier:
    """One side's end of a connection through two named pipes. Creating it blocks until the peer does too.

    Both sides use the same `seed`, so they draw the same random numbers and agree on each step's order.

    Args:
        pipe_paths: By side index, the pipe that the side writes to.
    """

    def __init__(self, pipe_paths: Sequence[str], side_index: int, seed: int) -> None:
        self._side_index = side_index
        self._random = random.Random(seed)
        # Both sides open the pipes in the same order, or they would deadlock.
        descriptors = [
            os.open(path, os.O_WRONLY if index == side_index else os.O_RDONLY)
            for index, path in enumerate(pipe_paths)
        ]
        self._to_peer = descriptors[side_index]
        self._from_peer = os.fdopen(descriptors[1 - side_index], "rb")

    def draw_seed(self) -> float:
        """Return a random number, which is the same on both sides."""
        return self._random.random()

    def run_step(self, action: Callable[[], Any]) -> SideValues[Any]:
        """Run each side's `action` in random order, one after the other, and return both JSON results.

        Raises:
            PeerExitedError: The peer closed its pipes.
        """
        is_first = self._random.getrandbits(1) == self._side_index
        if is_first:
            local_result = self._run_and_send(action)
            peer_result = self._receive_result()
        else:
            peer_result = self._receive_result()
            local_result = self._run_and_send(action)
        if self._side_index == BASE_INDEX:
            return SideValues(base=local_result, head=peer_result)
        return SideValues(base=peer_result, head=local_result)

    def close(self) -> None:
        os.close(self._to_peer)
        self._from_peer.close()

    def _run_and_send(self, action: Callable[[], Any]) -> Any:
        try:
            result = action()
            write_all(self._to_peer, encode_line(result))
        except BrokenPipeError:
            raise PeerExitedError from None
        return result

    def _receive_result(self) -> Any:
        line = self._from_peer.readline()
        if not line:
            raise PeerExitedError
        return json.loads(line)
