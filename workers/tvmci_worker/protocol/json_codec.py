"""Converts dataclasses to JSON and back.

Decoding is driven by type hints and validates every value, because a sandbox runs untrusted code. It supports
dataclasses, enums, `Literal`, unions, `list`, `tuple`, `dict`, JSON's scalar types and `Any`.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import threading
import types
import typing
from collections.abc import Callable
from enum import Enum
from typing import Any, Literal, TypeVar

JsonObject = dict[str, Any]

_Decoded = TypeVar("_Decoded")
_Decoder = Callable[[Any], Any]

# JSON has one number type, so an int is a valid float. The comparison is by exact type: a bool is no int.
_SCALAR_TYPES: dict[Any, tuple[type, ...]] = {
    str: (str,),
    bool: (bool,),
    int: (int,),
    float: (float, int),
    types.NoneType: (types.NoneType,),
}


class DecodeError(ValueError):
    """A JSON value does not match the type that it was decoded as."""


def encode_line(message: object) -> bytes:
    """Return `message` as one newline-terminated line of JSON. Dataclasses become objects."""
    return _LINE_ENCODER.encode(message).encode() + b"\n"


def to_json_value(message: object) -> Any:
    """Return `message` as the dicts, lists and scalars that a receiver of `encode_line` would parse."""
    return json.loads(_LINE_ENCODER.encode(message))


def compute_fingerprint(*parts: object) -> str:
    """Return the SHA-256 hex digest of `parts` as JSON. The order of dict keys does not affect it."""
    return hashlib.sha256(_SORTING_ENCODER.encode(parts).encode()).hexdigest()


def decode(target_type: type[_Decoded], value: object) -> _Decoded:
    """Convert the parsed JSON `value` to `target_type`. A missing field takes its default.

    Raises:
        DecodeError: `value` has a wrong type, an unknown field, or lacks a required field.
    """
    try:
        decoded: _Decoded = get_decoder(target_type)(value)
    except RecursionError:
        raise DecodeError("the value is nested too deeply") from None
    return decoded


def decode_line(target_type: type[_Decoded], line: bytes | str) -> _Decoded:
    """Parse `line` as JSON and convert it to `target_type`.

    Raises:
        DecodeError: `line` is not JSON, or does not match `target_type`.
    """
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"invalid JSON: {error}") from None
    return decode(target_type, value)


def get_decoder(target_type: Any) -> _Decoder:
    """Return the function that decodes `target_type`, which is built once in each process.

    Building it evaluates type hints, which is slow. A process that forks calls this beforehand.

    Raises:
        TypeError: The codec does not support `target_type`.
    """
    with _decoders_lock:
        if target_type not in _decoders:
            # A recursive dataclass finds this forwarder while its own decoder is being built.
            _decoders[target_type] = lambda value: _decoders[target_type](value)
            try:
                _decoders[target_type] = _build_decoder(target_type)
            except BaseException:
                del _decoders[target_type]
                raise
        return _decoders[target_type]


def _build_decoder(target_type: Any) -> _Decoder:
    origin = typing.get_origin(target_type)
    arguments = typing.get_args(target_type)
    if target_type is Any or target_type is object or isinstance(target_type, TypeVar):
        return lambda value: value
    if target_type in _SCALAR_TYPES:
        return _build_scalar_decoder(target_type)
    if origin is Literal:
        return _build_choice_decoder(arguments)
    if origin is typing.Union or origin is types.UnionType:
        return _build_union_decoder(arguments)
    if origin is list:
        return _build_list_decoder(arguments[0])
    if origin is tuple:
        return _build_tuple_decoder(arguments)
    if origin is dict:
        return _build_dict_decoder(*arguments)
    if dataclasses.is_dataclass(origin or target_type):
        return _build_dataclass_decoder(origin or target_type)
    if isinstance(target_type, type) and issubclass(target_type, Enum):
        return _build_choice_decoder(tuple(target_type))
    raise TypeError(f"cannot decode JSON as {target_type!r}")


def _make_type_error(expected: str, value: object) -> DecodeError:
    return DecodeError(f"expected {expected}, got {type(value).__name__}")


def _build_scalar_decoder(scalar_type: type) -> _Decoder:
    accepted_types = _SCALAR_TYPES[scalar_type]

    def decode_scalar(value: Any) -> Any:
        if type(value) not in accepted_types:
            raise _make_type_error(scalar_type.__name__, value)
        return value

    return decode_scalar


def _build_choice_decoder(choices: tuple[Any, ...]) -> _Decoder:
    """Return a decoder for the members of an enum or the values of a `Literal`."""
    by_json_value = {choice.value if isinstance(choice, Enum) else choice: choice for choice in choices}

    def decode_choice(value: Any) -> Any:
        if isinstance(value, list | dict) or value not in by_json_value:
            raise DecodeError(f"expected one of {list(by_json_value)}, got {repr(value)[:80]}")
        return by_json_value[value]

    return decode_choice


def _build_union_decoder(member_types: tuple[Any, ...]) -> _Decoder:
    """Return a decoder that takes the first member type that matches. Tag dataclasses with a `Literal`."""
    is_optional = types.NoneType in member_types
    decoders = [get_decoder(member) for member in member_types if member is not types.NoneType]

    def decode_union(value: Any) -> Any:
        if value is None and is_optional:
            return None
        reasons = []
        for decoder in decoders:
            try:
                return decoder(value)
            except DecodeError as error:
                reasons.append(str(error))
        raise DecodeError("; or ".join(reasons))

    return decode_union


def _build_list_decoder(item_type: Any) -> _Decoder:
    decode_item = get_decoder(item_type)

    def decode_list(value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise _make_type_error("an array", value)
        return [decode_item(item) for item in value]

    return decode_list


def _build_tuple_decoder(item_types: tuple[Any, ...]) -> _Decoder:
    if item_types[-1] is Ellipsis:
        decode_list = _build_list_decoder(item_types[0])
        return lambda value: tuple(decode_list(value))
    decoders = [get_decoder(item_type) for item_type in item_types]

    def decode_tuple(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list) or len(value) != len(decoders):
            raise _make_type_error(f"an array of length {len(decoders)}", value)
        return tuple(decoder(item) for decoder, item in zip(decoders, value, strict=True))

    return decode_tuple


def _build_dict_decoder(key_type: Any, item_type: Any) -> _Decoder:
    decode_key = get_decoder(key_type)
    decode_item = get_decoder(item_type)

    def decode_dict(value: Any) -> dict[Any, Any]:
        if not isinstance(value, dict):
            raise _make_type_error("an object", value)
        return {decode_key(key): decode_item(item) for key, item in value.items()}

    return decode_dict


def _build_dataclass_decoder(dataclass_type: Any) -> _Decoder:
    type_name = dataclass_type.__name__
    type_hints = typing.get_type_hints(dataclass_type)
    decoders = {name: get_decoder(type_hints[name]) for name in _list_field_names(dataclass_type)}

    def decode_dataclass(value: Any) -> Any:
        if not isinstance(value, dict):
            raise _make_type_error(f"an object for {type_name}", value)
        arguments = {}
        for name, item in value.items():
            if name not in decoders:
                raise DecodeError(f"{type_name} has no field {repr(name)[:80]}")
            try:
                arguments[name] = decoders[name](item)
            except DecodeError as error:
                raise DecodeError(f"{type_name}.{name}: {error}") from None
        try:
            return dataclass_type(**arguments)
        except (TypeError, ValueError) as error:  # a missing field, or a check in __post_init__
            raise DecodeError(f"{type_name}: {error}") from None

    return decode_dataclass


@functools.cache
def _list_field_names(dataclass_type: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(dataclass_type))


def _get_field_values(instance: Any) -> JsonObject:
    """Return a dataclass's fields by name. Raises TypeError for any other object, as `json` expects."""
    dataclass_type: Any = type(instance)
    return {name: getattr(instance, name) for name in _list_field_names(dataclass_type)}


_LINE_ENCODER = json.JSONEncoder(default=_get_field_values)
_SORTING_ENCODER = json.JSONEncoder(default=_get_field_values, sort_keys=True)
_decoders: dict[Any, _Decoder] = {}
_decoders_lock = threading.RLock()
