"""Finds the revision, pass and kernel behind new alerts, within a time budget."""

import asyncio
import logging

from tvmci.common.clock import Clock
from tvmci.model.alert import Alert, AlertKind, AlertState
from tvmci.model.diagnosis import Diagnosis, DiagnosisCommand
from tvmci.model.job import JobKind
from tvmci.model.result import ResultId
from tvmci.nightly.night_runner import NightRunner
from tvmci.store.alerts import list_findings, mark_diagnosed
from tvmci.store.database import Database
from tvmci.store.diagnoses import read_diagnosis
from tvmci.store.runs import get_run

# In the order in which they get their turn.
_DIAGNOSED_KINDS = (AlertKind.BROKE, AlertKind.CHANGED, AlertKind.DETUNED, AlertKind.SLOWER, AlertKind.DRIFT)
_MAX_FINDINGS_READ = 100
_FULL_BUDGET_FRACTION = 0.9

_logger = logging.getLogger(__name__)


async def diagnose_alerts(
    database: Database, clock: Clock, runner: NightRunner, alerts: list[Alert], budget_s: float
) -> list[str]:
    """Diagnose the open `alerts`, the most severe first, and return the revisions that bisection tried."""
    if not budget_s:
        return []
    deadline_s = clock.read_monotonic_s() + budget_s
    tried_revisions: list[str] = []
    for alert in _list_due_alerts(alerts):
        result_id = _choose_result(database, alert)
        if result_id is None:
            continue
        _logger.warning("Diagnosing alert %d: %s", alert.id, alert.title)
        diagnosis_before = read_diagnosis(database, result_id)
        remaining_s = deadline_s - clock.read_monotonic_s()
        try:
            await asyncio.wait_for(_run_commands(database, runner, diagnosis_before), remaining_s)
        except TimeoutError:
            _logger.warning("The time for diagnoses is up; --diagnose gives more")
            # One that used a whole budget and made no progress would starve the others every night.
            had_full_budget = remaining_s > _FULL_BUDGET_FRACTION * budget_s
            if had_full_budget and read_diagnosis(database, result_id) == diagnosis_before:
                mark_diagnosed(database, alert.id, result_id)
            break
        mark_diagnosed(database, alert.id, result_id)
        bisection = read_diagnosis(database, result_id).bisection
        if bisection:
            tried_revisions.extend(step.revision for step in bisection.steps)
    return tried_revisions


def _list_due_alerts(alerts: list[Alert]) -> list[Alert]:
    due_alerts = [
        alert
        for alert in alerts
        if alert.kind in _DIAGNOSED_KINDS and alert.state is AlertState.OPEN and not alert.diagnosed_result_id
    ]
    return sorted(due_alerts, key=lambda alert: (_DIAGNOSED_KINDS.index(alert.kind), -alert.id))


def _choose_result(database: Database, alert: Alert) -> ResultId | None:
    """Return the result of the alert's largest change in a workload. Tests cannot be diagnosed."""
    for finding in list_findings(database, alert.id, limit=_MAX_FINDINGS_READ):
        if finding.key.kind is JobKind.WORKLOAD:
            return finding.result_id
    return None


async def _run_commands(database: Database, runner: NightRunner, diagnosis: Diagnosis) -> None:
    result_id = diagnosis.result_id
    is_comparison = get_run(database, result_id.run_id).comparison is not None
    is_bisected = diagnosis.bisection is not None and diagnosis.bisection.is_finished
    commands = [DiagnosisCommand.EXPLAIN]
    if is_comparison and not is_bisected:
        commands.insert(0, DiagnosisCommand.BISECT)
    for command in commands:
        try:
            await runner.diagnose_result(command, result_id)
        except Exception as error:  # whatever went wrong, the alert must still be announced
            _logger.warning("Cannot %s %s: %s", command, result_id, error)
