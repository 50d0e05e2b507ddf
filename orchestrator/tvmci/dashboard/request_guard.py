"""The outermost middleware: it refuses unsafe requests, and adds security headers to every response."""

from collections.abc import Collection

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MAX_BODY_BYTES = 64 << 10
_CONTENT_SECURITY_POLICY = b"default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]


class RequestGuard:
    """Wraps `app`. With `allowed_hosts`, it answers only requests for those host names."""

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str] | None) -> None:
        self._app = app
        self._allowed_hosts = allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if "headers" in message:
                message = {**message, "headers": [*message["headers"], *_SECURITY_HEADERS]}
            await send(message)

        handler = self._check_request(Request(scope)) or self._app
        await handler(scope, receive, send_with_security_headers)

    def _check_request(self, request: Request) -> JSONResponse | None:
        """Return the response that refuses `request`, or None if it may proceed."""
        # Another site can point its own name at 127.0.0.1, and its page could then read the dashboard.
        if self._allowed_hosts and request.url.hostname not in self._allowed_hosts:
            return JSONResponse(
                {"detail": "To use this name, put the dashboard's address in TVMCI_URL."}, 421
            )
        body_bytes = int(request.headers.get("content-length", 0))
        if "transfer-encoding" in request.headers or body_bytes > _MAX_BODY_BYTES:
            return JSONResponse({"detail": "A body needs a Content-Length, of at most 64 KiB."}, 413)
        return None
