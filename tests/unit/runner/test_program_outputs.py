"""How the `execute` task names, checks and saves a program's outputs."""

from pathlib import Path

import numpy as np
import pytest

from tvmci_worker.protocol.build_tasks import DevicePlacement
from tvmci_worker.protocol.checking import CheckReport, MismatchKind
from tvmci_worker.protocol.program_tasks import ExecuteRequest, ProgramDescription
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.workload import PipelineDescription, WorkloadDescription, WorkloadKind
from tvmci_worker.runner.context import NullReporter, TaskContext
from tvmci_worker.runner.failures import TaskFailedError
from tvmci_worker.runner.program_outputs import check_outputs, save_outputs
from tvmci_worker.runner.values import Shape, load_value, normalize_value

ONES = np.ones(2, "float32")
ZEROS = np.zeros(2, "float32")


class FakeProgram:
    def convert_output(self, output):
        return normalize_value(output)


class RecordingReporter(NullReporter):
    progress = None

    def report_progress(self, progress):
        self.progress = progress


@pytest.fixture
def context():
    return TaskContext(blobs={}, scratch_directory=Path.cwd(), reporter=RecordingReporter())


def create_request(calls=(), **fields):
    workload = WorkloadDescription(WorkloadKind.PYTHON, "m.py", ["m.py"], calls=list(calls))
    program = ProgramDescription(workload, PipelineDescription(), DevicePlacement())
    return ExecuteRequest(program, job_timeout_s=10, **fields)


def get_check_error(request, context, outputs, expected_values):
    with pytest.raises(TaskFailedError) as raised:
        check_outputs(request, context, FakeProgram(), outputs, expected_values)
    assert raised.value.status is Status.MISMATCH
    return raised.value


def test_equal_outputs_have_no_error(context):
    report = check_outputs(create_request(), context, FakeProgram(), [ONES], (ONES,))
    assert report == CheckReport(max_abs_error=0, max_rel_error=0)


def test_the_first_data_set_that_differs_is_reported(context):
    request = create_request(output_names=["y"])
    error = get_check_error(request, context, [ONES, ZEROS, ZEROS], ((ONES,),) * 3)
    assert str(error).startswith("in data set 1, output 'y' differs in 2 of 2 elements")
    assert str(error).endswith("; 1 more differ")
    assert context.reporter.progress.data_set_index == 1
    assert error.check_report.max_abs_error == 1


def test_each_occurrence_of_a_call_is_numbered(context):
    error = get_check_error(create_request(calls=["decode"]), context, [(ONES, ZEROS)], ((ONES, ONES),))
    assert str(error).startswith("in call 2, output differs")


def test_a_wrong_output_count_is_a_structure_mismatch_without_errors(context):
    error = get_check_error(create_request(output_names=["y", "z"]), context, [ONES], ((ONES, ONES),))
    assert [mismatch.kind for mismatch in error.check_report.mismatches] == [MismatchKind.STRUCTURE]
    assert error.check_report.max_abs_error is None


def test_only_ten_mismatches_are_kept_but_all_are_counted(context):
    error = get_check_error(create_request(), context, [(ZEROS,) * 12], ((ONES,) * 12,))
    assert len(error.check_report.mismatches) == 10
    assert str(error).endswith("; 11 more differ")


def test_an_output_that_is_no_value_is_a_mismatch(context):
    error = get_check_error(create_request(), context, [object()], (ONES,))
    assert str(error).startswith("the output is unreadable: TypeError")


def test_the_values_of_a_random_model_are_not_compared(context):
    report = check_outputs(
        create_request(random_operator="Bernoulli"), context, FakeProgram(), [ZEROS], (ONES,)
    )
    assert report == CheckReport(
        unchecked_reason="Bernoulli is random, so only shapes and dtypes were checked"
    )


def test_generated_inputs_that_give_only_nan_check_nothing(context):
    nans = np.full(2, np.nan)
    report = check_outputs(create_request(has_generated_inputs=True), context, FakeProgram(), [nans], (nans,))
    assert "nothing but NaN" in report.unchecked_reason


def test_a_saved_onnx_shape_is_an_int64_tensor(context):
    save_outputs(create_request(output_names=["y"]), context, FakeProgram(), [Shape([2, 3])])
    [[tensor]] = load_value(context.output_paths["expected"])
    np.testing.assert_array_equal(tensor, np.array([2, 3], "int64"), strict=True)


def test_an_output_that_is_no_value_is_not_saved(context):
    save_outputs(create_request(), context, FakeProgram(), [object()])
    assert context.output_paths == {}
