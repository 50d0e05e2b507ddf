"""The JSON in which clients and the head exchange tvmci's dataclasses.

Its keys are the Python field names, so renaming a field needs a new `head_connection.PROTOCOL_VERSION`.
It is neither stored nor public.
"""

import dataclasses
import functools
import json
from collections.abc import Hashable
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from pydantic import TypeAdapter


def encode_message(message: object) -> bytes:
    """Return `message` as one newline-terminated line of JSON.

    This uses the standard library, because pydantic rejects the surrogates of an undecodable file name.
    """
    return json.dumps(message, default=_convert_to_json).encode() + b"\n"


def decode_message[T](message_type: type[T], value: object) -> T:
    """Convert `value`, the parsed JSON of a message, to `message_type`."""
    adapter: TypeAdapter[T] = _get_adapter(cast(Hashable, message_type))
    return adapter.validate_python(value)


def _convert_to_json(value: Any) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, frozenset):
        return list(value)
    return {name: getattr(value, name) for name in _list_field_names(value.__class__)}


@functools.cache
def _list_field_names(dataclass_type: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(dataclass_type)]


@functools.cache
def _get_adapter(message_type: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(message_type)
