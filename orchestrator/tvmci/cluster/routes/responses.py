"""Builds the service's JSON responses."""

from fastapi.responses import Response

from tvmci.cluster.wire_format import encode_message


def create_json_response(message: object) -> Response:
    """Encode `message` in the wire format, and not with FastAPI's slower and stricter encoder."""
    return Response(encode_message(message), media_type="application/json")
