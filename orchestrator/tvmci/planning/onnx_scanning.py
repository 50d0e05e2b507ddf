"""Finds an ONNX model's external data and dimension names by searching its bytes.

Parsing would make the driver hold the whole model in memory. A search can also match inside a tensor's data,
so its results may include strings that the model does not define, but they miss none.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

# Each pattern ends with a group for the varint length of the protobuf string that follows it.
# A tensor's external_data entry has the key "location" (field 1) and then its value (field 2).
_EXTERNAL_DATA_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
# A shape's dim (field 1) has a dim_param (field 2).
_DIM_PARAM = re.compile(rb"\x0a[\x03-\x7f]\x12([\x01-\x7d])")
# A value's name (field 1) is followed by its type (field 2).
_TYPED_NAME_TEMPLATE = rb"\x0a([\x01-\x7f])(?=%s\x12)"

_CHUNK_BYTES = 1 << 22
_CHUNK_OVERLAP_BYTES = 20_000  # more than a two-byte varint can count


def find_external_data(model_path: str) -> set[str]:
    """Return the paths of the model's external data files that are inside its directory.

    Files outside it are not sent to workers, where onnx then rejects the model. Raises `ValueError` for a
    link that leads outside, unless it leads to the model's real directory, as in Hugging Face's cache.
    """
    directory = os.path.dirname(model_path)
    allowed_directories = (os.path.realpath(directory), os.path.dirname(os.path.realpath(model_path)))
    locations = {os.path.normpath(text) for text in _search_strings(model_path, _EXTERNAL_DATA_LOCATION)}
    candidates = {os.path.join(directory, name) for name in locations if not name.startswith(("/", "../"))}
    paths = {path for path in candidates if os.path.isfile(path)}
    for path in sorted(paths):
        real_path = Path(path).resolve()
        if not any(real_path.is_relative_to(allowed) for allowed in allowed_directories):
            raise ValueError(f"{path} is a link that leads out of the model's folder; put the file there")
    return paths


def find_dimension_names(model_path: str, requested_names: Iterable[str]) -> set[str]:
    """Return the symbolic dimensions, and each `INPUT:AXIS` of `requested_names` whose input exists."""
    names = set(_search_strings(model_path, _DIM_PARAM))
    for requested_name in requested_names:
        input_name = os.fsencode(requested_name.rpartition(":")[0])
        if not input_name:
            continue
        pattern = re.compile(_TYPED_NAME_TEMPLATE % re.escape(input_name))
        if any(_search_strings(model_path, pattern)):
            names.add(requested_name)
    return names


def _search_strings(model_path: str, pattern: re.Pattern[bytes]) -> Iterator[str]:
    """Yield the protobuf string that follows each match of `pattern`."""
    with open(model_path, "rb", buffering=0) as file:
        size_bytes = os.fstat(file.fileno()).st_size
        for offset in range(0, size_bytes, _CHUNK_BYTES):
            chunk_bytes = min(_CHUNK_BYTES + _CHUNK_OVERLAP_BYTES, size_bytes - offset)
            chunk = os.pread(file.fileno(), chunk_bytes, offset)
            for match in pattern.finditer(chunk):
                length = _decode_varint(match[1])
                yield os.fsdecode(chunk[match.end() : match.end() + length])


def _decode_varint(encoded: bytes) -> int:
    return sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(encoded))
