"""Secrets and credentials stay out of recorded text."""

from hypothesis import given
from hypothesis import strategies as st

from tvmci_worker.host.redaction import redact_json, redact_secrets
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.toolchain import Toolchain


def create_toolchain(secret):
    return Toolchain("name", "python", env={"KEY": secret, "PUBLIC": "visible"}, secrets=["KEY"])


@given(st.text("abcdef0123", min_size=30, max_size=60), st.integers(12, 30))
def test_a_secret_is_redacted_whether_complete_escaped_or_truncated(line, truncated_length):
    text = f"<{line}\n{line}> <{line}\\n{line}> <{line[:truncated_length]}"
    assert redact_secrets(text, create_toolchain(f"{line}\n{line}")) == "<$KEY> <$KEY\\n$KEY> <$KEY"


def test_a_secret_at_the_start_of_the_text_is_redacted():
    assert redact_secrets("swordfish is visible", create_toolchain("swordfish")) == "$KEY is visible"


def test_a_very_short_secret_is_left_alone():
    assert redact_secrets("exit code 1", create_toolchain("1")) == "exit code 1"


def test_strings_in_json_are_redacted_at_any_depth():
    value = {"reports": [{"log": "got swordfish", "count": 1}]}
    assert redact_json(value, create_toolchain("swordfish")) == {"reports": [{"log": "got $KEY", "count": 1}]}


def test_urls_lose_their_credentials_but_keep_an_ssh_user():
    assert strip_credentials("git:https://me:p@ss@host/a@main") == "git:https://host/a@main"
    assert strip_credentials("ssh://git@host/a git@host:a") == "ssh://git@host/a git@host:a"
