"""Posts new alerts to the webhook that `TVMCI_WEBHOOK` names."""

import html
import os
import re

from tvmci.common.text import format_count, to_single_line
from tvmci.model.alert import Alert
from tvmci.model.nightly import Webhook
from tvmci.reports.alerts import format_alert_line
from tvmci.reports.document_builder import create_alert_document
from tvmci.reports.json_report import encode_document
from tvmci.store.alerts import list_unannounced_alerts, mark_announced
from tvmci.store.database import Database
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.json_codec import JsonObject

_HTTP_URL = re.compile(r"https?://[^\s/<>|]+[^\s<>|]*")  # Slack's links are <URL|text>
_MAX_LISTED_ALERTS = 20
_MAX_QUOTE_LENGTH = 400
_POST_TIMEOUT_S = 15


def read_url_variable(name: str) -> str:
    """Return the URL in the environment variable `name`, or "". Raises `UsageError` if it is not one."""
    url = os.environ.get(name, "").strip()
    if url and not _HTTP_URL.fullmatch(url):
        raise UsageError(f"{name} should be a URL that starts with https:// or http://")
    return url


def read_webhook() -> Webhook | None:
    """Return the webhook that the environment configures, if any."""
    url = read_url_variable("TVMCI_WEBHOOK")
    dashboard_url = read_url_variable("TVMCI_URL").rstrip("/")
    return Webhook(url, dashboard_url) if url else None


def announce_alerts(database: Database, webhook: Webhook, track: str | None) -> None:
    """Post the unannounced alerts of `track` in one message; without a track, those about missed nights.

    Raises `InfrastructureError` if the post fails. The alerts then wait for the next call.
    """
    import httpx  # slow to import, and most calls have no webhook

    with database.try_lock("announce") as is_locked:
        alerts = list_unannounced_alerts(database, track) if is_locked else []
        if not alerts:
            return
        payload = create_payload(alerts, webhook.dashboard_url)
        try:
            response = httpx.post(webhook.url, json=payload, timeout=_POST_TIMEOUT_S)
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # its text may hold the secret URL
            raise InfrastructureError(f"cannot reach the webhook: {type(error).__name__}") from None
        if not response.is_success:
            raise InfrastructureError(f"the webhook answers {response.status_code}")
        mark_announced(database, [alert.id for alert in alerts])


def create_payload(alerts: list[Alert], dashboard_url: str) -> JsonObject:
    """Return the message: `text` for Slack, and `alerts` for programs."""
    tracks = dict.fromkeys(alert.track for alert in alerts)
    lines = [f"tvmci: {format_count(len(alerts), 'new alert')} for {', '.join(map(_quote_text, tracks))}"]
    for alert in alerts[:_MAX_LISTED_ALERTS]:
        url = _get_alert_url(alert, dashboard_url)
        name = f"<{url}|Alert {alert.id}>" if url else f"Alert {alert.id}"
        lines.append(f"{name} {_quote_text(format_alert_line(alert))}")
    if len(alerts) > _MAX_LISTED_ALERTS:
        lines.append(f"and {len(alerts) - _MAX_LISTED_ALERTS} more")
    return {
        "text": "\n".join(lines),
        "alerts": [_encode_posted_alert(alert, dashboard_url) for alert in alerts],
    }


def _encode_posted_alert(alert: Alert, dashboard_url: str) -> JsonObject:
    encoded = encode_document(create_alert_document(alert))
    encoded["raised_at"] = alert.raised_at.isoformat()
    encoded["marked_at"] = None  # a marked alert is never announced
    encoded["url"] = _get_alert_url(alert, dashboard_url)
    return encoded


def _get_alert_url(alert: Alert, dashboard_url: str) -> str | None:
    return f"{dashboard_url}/alerts/{alert.id}" if dashboard_url else None


def _quote_text(text: str) -> str:
    """Put `text` in a code span, where a user's name cannot become a link, a mention or emphasis."""
    line = to_single_line(text, _MAX_QUOTE_LENGTH).replace("`", "'")
    return f"`{html.escape(line, quote=False)}`"
