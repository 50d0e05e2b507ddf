"""The list of alerts, one alert with its findings, and the marking of an alert, which is the only write."""

import hmac
import re
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, HTTPException, Path, Query
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ConfigDict, Field

from tvmci.dashboard.parameters import (
    TEMPLATE_ONLY,
    DatabaseParameter,
    Page,
    PageParameter,
    SearchParameter,
    ServicesParameter,
    TextParameter,
)
from tvmci.dashboard.views.results import get_result
from tvmci.dashboard.views.tracks import resolve_tracks
from tvmci.model.alert import Alert, AlertKind, AlertMark, AlertState
from tvmci.model.diagnosis import Diagnosis
from tvmci.reports.diagnosis_documents import DiagnosisDocument, create_diagnosis_document
from tvmci.reports.document_builder import create_alert_document
from tvmci.reports.documents import AlertDocument
from tvmci.store.alerts import StoredFinding, list_findings, mark_alert, read_alerts, search_alerts
from tvmci.store.database import Database
from tvmci.store.diagnoses import read_diagnosis

_WEB_LINK = re.compile(r"https?://\S+", re.IGNORECASE)

AlertIdParameter = Annotated[int, Path(alias="alert", ge=0, lt=2**31)]
KindParameter = Annotated[str, Query(pattern=f"^(|{'|'.join(AlertKind)})$")]
StateParameter = Literal["", "active", "open", "acknowledged", "expected", "invalid", "closed", "news"]
CredentialsParameter = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


@dataclass(frozen=True, kw_only=True)
class FindingRow:
    """One job's part in an alert. `since` and `until` are positions."""

    alert: int
    series: int
    workload: str
    target: str
    pipeline: str
    since: int
    until: int
    is_closed: bool
    result: str | None
    message: str
    ratio: float | None
    ratio_low: float | None
    ratio_high: float | None


@dataclass(frozen=True, kw_only=True)
class AlertResponse:
    """`command` and `repro` are for the first of the page's jobs."""

    alert: AlertDocument
    command: str | None
    repro: str | None
    diagnosis: DiagnosisDocument | None
    rows: Page[FindingRow]
    stored_diagnosis: Annotated[Diagnosis | None, TEMPLATE_ONLY]


class MarkRequest(BaseModel):
    """A null `mark` removes the mark. A note or link that is left out stays."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    mark: AlertMark | None
    note: str | None = Field(None, max_length=4_000)
    link: str | None = Field(None, max_length=1_000)


def list_alerts(
    database: DatabaseParameter,
    paging: PageParameter,
    text: SearchParameter = "",
    state: StateParameter = "",
    kind: KindParameter = "",
    track: TextParameter = "",
) -> Page[AlertDocument]:
    """The newest first. `active` is open or acknowledged. `q` is part of a title, cause, note or workload."""
    resolve_tracks(database, track)
    matches = search_alerts(
        database,
        track=track,
        kind=AlertKind(kind) if kind else None,
        state=None if state in ("", "active") else AlertState(state),
        only_active=state == "active",
        text=text.strip(),
        limit=paging.limit,
        offset=paging.offset,
    )
    return paging.create_page([create_alert_document(alert) for alert in matches.items], matches.total_count)


def get_alert(
    database: DatabaseParameter, paging: PageParameter, alert_id: AlertIdParameter
) -> AlertResponse:
    """One alert, with its jobs."""
    alert = _resolve_alert(database, alert_id)
    findings = list_findings(database, alert_id, limit=paging.limit, offset=paging.offset)
    first_result = None
    if findings and findings[0].result_id:
        first_result = get_result(database, str(findings[0].result_id))
    diagnosis = None
    if alert.diagnosed_result_id:
        diagnosis = read_diagnosis(database, alert.diagnosed_result_id)
    elif first_result:
        diagnosis = first_result.stored_diagnosis
    return AlertResponse(
        alert=create_alert_document(alert),
        command=first_result.command if first_result else None,
        repro=first_result.repro if first_result else None,
        diagnosis=create_diagnosis_document(diagnosis) if diagnosis else None,
        rows=paging.create_page([create_finding_row(finding) for finding in findings], alert.finding_count),
        stored_diagnosis=diagnosis,
    )


def check_token(services: ServicesParameter, credentials: CredentialsParameter) -> None:
    """Raise a 401 without the token. No cookie stands in for it, so another site's page cannot write."""
    if not credentials or not hmac.compare_digest(credentials.credentials.encode(), services.token.encode()):
        raise HTTPException(401, "That is not this dashboard's token.", {"WWW-Authenticate": "Bearer"})


def set_mark(database: DatabaseParameter, alert_id: AlertIdParameter, body: MarkRequest) -> AlertDocument:
    """Set an alert's mark, note and link."""
    if body.link and not _WEB_LINK.fullmatch(body.link):
        raise HTTPException(400, "A link starts with https:// or http://, and has no spaces.")
    mark_alert(database, alert_id, body.mark, note=body.note, link=body.link)
    return create_alert_document(_resolve_alert(database, alert_id))


def create_finding_row(stored: StoredFinding) -> FindingRow:
    finding = stored.finding
    return FindingRow(
        alert=stored.alert_id,
        series=stored.tracked_job_id,
        workload=stored.key.workload,
        target=stored.key.target,
        pipeline=stored.key.pipeline,
        since=finding.since,
        until=finding.until,
        is_closed=finding.closed_position is not None,
        result=str(finding.result_id) if finding.result_id else None,
        message=finding.message,
        ratio=finding.ratio,
        ratio_low=finding.ratio_low,
        ratio_high=finding.ratio_high,
    )


def _resolve_alert(database: Database, alert_id: int) -> Alert:
    alerts = read_alerts(database, [alert_id])
    if not alerts:
        raise HTTPException(404, f"There is no alert {alert_id}.")
    return alerts[0]
