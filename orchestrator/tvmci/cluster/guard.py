"""What all routes of the head's service share: the token and version checks, and the error statuses."""

import hmac
from collections.abc import Iterable
from http import HTTPStatus

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import PlainTextResponse, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tvmci_worker.node.head_connection import PROTOCOL_HEADER, PROTOCOL_VERSION
from tvmci_worker.protocol.errors import InfrastructureError, UsageError


def create_guarded_app(routers: Iterable[APIRouter], token: str) -> ASGIApp:
    """Serve `routers` under /api, to requests that have `token` and this tvmci's protocol version."""
    app = FastAPI(openapi_url=None)
    for router in routers:
        app.include_router(router, prefix="/api")
    for error_type in UsageError, InfrastructureError, OSError:
        app.add_exception_handler(error_type, _create_error_response)

    # This wraps FastAPI, which would read the body of an unauthenticated request before any dependency ran.
    async def guard_request(scope: Scope, receive: Receive, send: Send) -> None:
        rejection = _check_headers(Headers(scope=scope), token)
        await (rejection or app)(scope, receive, send)

    return guard_request


def _check_headers(headers: Headers, token: str) -> Response | None:
    """Return the response that rejects the request, or None if it may proceed."""
    if not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {token}".encode()):
        return PlainTextResponse("the cluster refuses the token; check TVMCI_TOKEN", HTTPStatus.UNAUTHORIZED)
    if headers.get(PROTOCOL_HEADER, PROTOCOL_VERSION) != PROTOCOL_VERSION:
        return PlainTextResponse(
            "this tvmci is too old or too new for the cluster; install the head's", HTTPStatus.BAD_REQUEST
        )
    return None


def _create_error_response(request: Request, error: Exception) -> Response:
    """`HeadConnection` raises a status below 500 as a `UsageError`, and any other as a `HeadError`."""
    message = str(error)
    if isinstance(error, UsageError):
        status = HTTPStatus.BAD_REQUEST
    elif isinstance(error, OSError):
        status = HTTPStatus.INSUFFICIENT_STORAGE
        message = f"on the head: {error}"
    else:
        status = HTTPStatus.SERVICE_UNAVAILABLE
    return PlainTextResponse(message.encode(errors="backslashreplace"), status)
