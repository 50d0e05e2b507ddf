"""Reads TOML files that users edit, and explains the common mistakes in them."""

import re
import tomllib
import unicodedata
from pathlib import Path

from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import JsonObject

_MAX_FILE_MIB = 32


def read_text(path: Path) -> str:
    """Read UTF-8, with or without a byte order mark. Raises `UsageError` if that fails."""
    try:
        if path.stat().st_size > _MAX_FILE_MIB << 20:
            raise UsageError(f"{path} is larger than {_MAX_FILE_MIB} MiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}: line {line_number} is not UTF-8; save the file as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def read_toml(path: Path) -> JsonObject:
    """Parse the file at `path`. Raises `UsageError` if it is unreadable or not TOML."""
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: {error}{_suggest_fix(error)}") from None
    except RecursionError:
        raise UsageError(f"{path} nests too deeply") from None


def _suggest_fix(error: tomllib.TOMLDecodeError) -> str:
    """Return a clause for a Windows path or a word processor's quote or space, and otherwise nothing."""
    if re.search(r"\\|hex value", error.msg):
        return "; write paths with / and not \\"
    character = error.doc[error.pos : error.pos + 1]
    if character.isascii():
        return ""
    character_name = unicodedata.name(character, ascii(character)).lower()
    return f"; type a plain character for the {character_name} there"
