"""Measures one pair of a comparison in which a side runs on a board.

A board's RPC server accepts one client, so this one process loads and times both sides.
"""

from __future__ import annotations

import math
import random
import statistics
from dataclasses import replace

from tvmci_worker.protocol.failure import TaskProgress
from tvmci_worker.protocol.messages import BoardSession
from tvmci_worker.protocol.pair_tasks import (
    BASE_INDEX,
    HEAD_INDEX,
    MeasurePairsRequest,
    MeasurePairsResponse,
    get_side_blob_prefix,
)
from tvmci_worker.protocol.program_tasks import EngineKind
from tvmci_worker.protocol.timing import TimingClock
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.engines.engine import Engine, Program
from tvmci_worker.runner.engines.loading import load_data_set, open_engine
from tvmci_worker.runner.measurement.latency import read_timing_metadata
from tvmci_worker.runner.measurement.rounds import Round, SideValues, get_latency_samples, measure_rounds

_MIN_SAMPLE_S = 0.000_2
_MIN_CALL_S = 1e-9
_SHORT_CALL_SAMPLE_COUNT = 3


class BoardPairMeasurement:
    """A merged `measure_pairs` task. It reports the running side as progress, to attribute a failure."""

    def __init__(self, request: MeasurePairsRequest, context: TaskContext) -> None:
        assert request.base_program and request.program
        self._descriptions = SideValues(base=request.base_program, head=request.program)
        self._options = request.options
        self._context = context
        self._random = random.Random(request.options.seed)
        self._engines: dict[tuple[EngineKind, BoardSession | None], Engine] = {}
        self._programs: dict[int, Program] = {}  # by side index

    def measure_pair(self) -> MeasurePairsResponse:
        """Return the head's response, which contains the base's."""
        for side_index in self._shuffle_sides():
            self._load_side(side_index)
        first_round = self._measure_round(calls_per_sample=1, sample_count=1)
        call_s = max(first_round.base, first_round.head)
        is_stateful = self._programs[BASE_INDEX].is_stateful
        calls_per_sample = 1 if is_stateful else math.ceil(_MIN_SAMPLE_S / call_s)
        sample_count = _SHORT_CALL_SAMPLE_COUNT if call_s < _MIN_SAMPLE_S else 1
        rounds = measure_rounds(
            lambda: self._measure_round(calls_per_sample, sample_count), calls_per_sample, self._options
        )
        base_response = self._make_response(BASE_INDEX, rounds, calls_per_sample)
        head_response = self._make_response(HEAD_INDEX, rounds, calls_per_sample)
        return replace(head_response, base=base_response)

    def _shuffle_sides(self) -> list[int]:
        return self._random.sample([BASE_INDEX, HEAD_INDEX], 2)

    def _load_side(self, side_index: int) -> None:
        self._context.reporter.report_progress(TaskProgress(side_index=side_index))
        description = self._descriptions.get_side(side_index)
        context = self._create_side_context(side_index)
        board_session = self._context.board_sessions[side_index]
        engine_key = (description.engine, board_session)
        if engine_key not in self._engines:
            self._engines[engine_key] = open_engine(description, context, board_session)
        program = self._engines[engine_key].load_program(description, context)
        program.set_inputs(load_data_set(context))
        self._programs[side_index] = program

    def _create_side_context(self, side_index: int) -> TaskContext:
        """Return a context with its own scratch directory, and that side's blobs under their usual names."""
        scratch_directory = self._context.scratch_directory / str(side_index)
        scratch_directory.mkdir()
        prefix = get_side_blob_prefix(side_index)
        blobs = {name.removeprefix(prefix): path for name, path in self._context.blobs.items()}
        return TaskContext(blobs=blobs, scratch_directory=scratch_directory)

    def _measure_round(self, calls_per_sample: int, sample_count: int) -> Round:
        call_s_by_side = {}
        for side_index in self._shuffle_sides():
            self._context.reporter.report_progress(TaskProgress(side_index=side_index))
            samples_s = self._programs[side_index].time_calls(calls_per_sample, sample_count)
            call_s_by_side[side_index] = max(statistics.median(samples_s), _MIN_CALL_S)
        return SideValues(base=call_s_by_side[BASE_INDEX], head=call_s_by_side[HEAD_INDEX])

    def _make_response(
        self, side_index: int, rounds: list[Round], calls_per_sample: int
    ) -> MeasurePairsResponse:
        metadata = read_timing_metadata(
            self._context.board_sessions[side_index], self._descriptions.get_side(side_index).threads
        )
        return MeasurePairsResponse(
            pairs=[get_latency_samples(rounds, side_index)],
            metadata=replace(metadata, calls_per_sample=calls_per_sample, clock=TimingClock.WALL),
        )
