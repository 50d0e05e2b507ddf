"""Removes credentials from text that is logged or stored."""

import re

_USER_INFO = re.compile(r"(?<=://)(?<!ssh://)[^/\s]*@")


def strip_credentials(text: str) -> str:
    """Return `text` without the user and password of each URL in it. An SSH user is not secret, and stays."""
    return _USER_INFO.sub("", text)
