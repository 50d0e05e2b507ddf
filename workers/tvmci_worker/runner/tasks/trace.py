"""The `trace` task: repeats a build, and records the duration of each pass and the IR after it."""

from __future__ import annotations

import gzip
import time
from dataclasses import dataclass
from typing import Any

import tvm

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.build_tasks import TraceRequest, TraceStep
from tvmci_worker.protocol.failure import CODE_GENERATION_STAGE, IMPORTER_STAGE, PIPELINE_STAGE, TaskProgress
from tvmci_worker.protocol.json_codec import encode_line
from tvmci_worker.protocol.task import EmptyResponse
from tvmci_worker.protocol.workload import WorkloadKind
from tvmci_worker.runner.compat.ir import get_variable_name
from tvmci_worker.runner.compat.modules import observe_onnx_operators
from tvmci_worker.runner.compilation import build_artifact
from tvmci_worker.runner.context import TaskContext, TaskReporter

_MAX_IR_CHARS = 200_000_000


def run_task(request: TraceRequest, context: TaskContext) -> EmptyResponse:
    """Build while reporting each stage as progress, and write the steps in place of the artifact."""
    reporter = context.reporter
    if request.build.workload.kind is WorkloadKind.ONNX:
        observe_onnx_operators(
            lambda operator: reporter.report_progress(TaskProgress(stage=IMPORTER_STAGE, operator=operator))
        )
    tracer = _BuildTracer(reporter, max_ir_chars=_MAX_IR_CHARS if request.record_ir else 0)

    def create_instrument(imported_module: Any) -> Any:
        tracer.finish_import(imported_module)
        return _TracingInstrument(tracer)

    build_artifact(request.build, context, create_instrument)
    tracer.finish_build()
    context.output_paths.clear()
    with gzip.open(context.add_output(blob_names.TRACE_STEPS), "wb", compresslevel=1) as file:
        file.write(encode_line(tracer.steps))
    return EmptyResponse()


@dataclass(frozen=True)
class _RunningPass:
    name: str
    started_at: float

    @property
    def is_sequence(self) -> bool:
        """Whether the pass only runs other passes."""
        return self.name == "sequential" or self.name.endswith("pipeline")


@dataclass(frozen=True)
class _PrintedFunction:
    function: Any
    script: str


class _BuildTracer:
    """Collects the `steps` of a build. All times are CPU times.

    The passes that a pass runs internally, as FoldConstant does, count as a part of it.
    """

    def __init__(self, reporter: TaskReporter, max_ir_chars: int) -> None:
        self.steps: list[TraceStep] = []
        self._reporter = reporter
        self._remaining_ir_chars = max_ir_chars
        self._pass_stack: list[_RunningPass] = []
        self._printed_functions: dict[str, _PrintedFunction] = {}  # the latest version of each, by name
        self._last_step_ended_at = time.process_time()

    def finish_import(self, module: Any) -> None:
        self._add_step(IMPORTER_STAGE, time.process_time() - self._last_step_ended_at, module)
        self._report_stage(PIPELINE_STAGE)

    def start_pass(self, name: str) -> None:
        if not self._is_inside_pass():
            self._report_stage(name)
        self._pass_stack.append(_RunningPass(name, time.process_time()))

    def finish_pass(self, module: Any) -> None:
        finished = self._pass_stack.pop()
        if self._is_inside_pass():
            return
        duration_s = 0 if finished.is_sequence else time.process_time() - finished.started_at
        self._add_step(finished.name, duration_s, module)
        self._report_stage(self._pass_stack[-1].name if self._pass_stack else CODE_GENERATION_STAGE)

    def finish_build(self) -> None:
        self.steps.append(TraceStep(CODE_GENERATION_STAGE, time.process_time() - self._last_step_ended_at))

    def _is_inside_pass(self) -> bool:
        return any(not running.is_sequence for running in self._pass_stack)

    def _report_stage(self, stage: str) -> None:
        self._reporter.report_progress(TaskProgress(stage=stage))

    def _add_step(self, name: str, duration_s: float, module: Any) -> None:
        functions = self._print_changed_functions(module) if self._remaining_ir_chars > 0 else {}
        self.steps.append(TraceStep(name, duration_s, functions))
        self._last_step_ended_at = time.process_time()

    def _print_changed_functions(self, module: Any) -> dict[str, str]:
        """Return the script of each function whose text differs from its previous one."""
        changed_scripts = {}
        for variable, function in module.functions_items():
            name = str(get_variable_name(variable))
            previous = self._printed_functions.get(name)
            if previous and function.same_as(previous.function):
                continue
            script = function.script()
            self._printed_functions[name] = _PrintedFunction(function, script)
            if not previous or script != previous.script:
                changed_scripts[name] = script
                self._remaining_ir_chars -= len(script)
        return changed_scripts


@tvm.instrument.pass_instrument
class _TracingInstrument:
    """Forwards TVM's pass callbacks to a `_BuildTracer`."""

    def __init__(self, tracer: _BuildTracer) -> None:
        self._tracer = tracer

    def run_before_pass(self, module: Any, info: Any) -> None:
        self._tracer.start_pass(str(info.name))

    def run_after_pass(self, module: Any, info: Any) -> None:
        self._tracer.finish_pass(module)
