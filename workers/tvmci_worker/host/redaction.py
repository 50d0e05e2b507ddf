"""Removes the values of a toolchain's secret variables from text that is going to be recorded."""

from typing import Any

from tvmci_worker.protocol.toolchain import Toolchain

_MIN_SECRET_LENGTH = 6  # redacting a value such as "1" would corrupt every log
_FRAGMENT_LENGTH = 12


def redact_secrets(text: str, toolchain: Toolchain | None) -> str:
    """Replace each secret of `toolchain` in `text` with `$NAME`.

    Any long fragment of a secret is replaced too, since a job may escape it or a size limit may truncate it.
    """
    if toolchain:
        for name in toolchain.secrets:
            text = _redact_secret(text, toolchain.env[name], f"${name}")
    return text


def redact_json(value: Any, toolchain: Toolchain | None) -> Any:
    """Apply `redact_secrets` to every string in the JSON `value`, apart from the keys of objects."""
    if not (toolchain and toolchain.secrets):
        return value
    if isinstance(value, dict):
        return {key: redact_json(item, toolchain) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_json(item, toolchain) for item in value]
    if isinstance(value, str):
        return redact_secrets(value, toolchain)
    return value


def _redact_secret(text: str, secret: str, placeholder: str) -> str:
    """Replace each run of overlapping or adjacent fragments of `secret` with one `placeholder`."""
    if len(secret) < _MIN_SECRET_LENGTH:
        return text
    length = min(len(secret), _FRAGMENT_LENGTH)
    fragments = {secret[start : start + length] for start in range(len(secret) - length + 1)}
    parts: list[str] = []
    redacted_end = 0
    for start in range(len(text) - length + 1):
        if text[start : start + length] not in fragments:
            continue
        if start > redacted_end or not parts:
            parts += [text[redacted_end:start], placeholder]
        redacted_end = start + length
    return "".join(parts) + text[redacted_end:]
