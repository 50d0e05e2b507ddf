"""Parses the text or suite table that names a toolchain into an `InstallSpec`."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tvmci.common.errors import suggest_name
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.toolchain import InstallSpec

if TYPE_CHECKING:
    from tvmci.planning.suite_file import ToolchainTable

_RELEASE = re.compile(r"v?(?P<minor>\d+\.\d+)(?P<patch>\.\d+)?(?P<suffix>(?:\.?(?:post|rc|dev)\d+)*)")
# git would take a leading hyphen for an option. A colon shows that the text is part of a URL.
_GIT_REVISION = re.compile(r"[^-:\s][^:\s]*")
# A URL that ends before its path was cut at the @ of its own user name, as in git:https://user@host/path.
_GIT_URL_START = re.compile(r"(?!-)(?![\w+]+://[^/]*$).")
_REMOTE_URL_START = re.compile(r"[^/]+:")
_FORMS = "current, a release such as 0.26.0, a wheel, a Python interpreter, git:URL@REV or docker:IMAGE"


def parse_install_spec(text: str, directory: Path, known_names: Sequence[str] = ()) -> InstallSpec:
    """Parse `text`, in which paths are relative to `directory`.

    Raises `UsageError` if it has none of the forms; the message suggests one of the suite's `known_names`.
    """
    name = strip_credentials(text)
    if "\0" in text:
        raise UsageError(f"the toolchain {name!r} holds a NUL")
    if text == "current":
        return InstallSpec(name=name, kind="python", source=sys.executable)
    if text.startswith("docker:") and text != "docker:":
        return InstallSpec(name=name, kind="docker", source=text.removeprefix("docker:"))
    if text.startswith("git:"):
        return _parse_git_spec(text, name, directory)
    if match := _RELEASE.fullmatch(text):
        version = match["minor"] + (match["patch"] or ".0") + match["suffix"]
        return InstallSpec(name=name, kind="release", source=version)

    # Links are not resolved: the link from a virtual environment to its Python is what selects it.
    path = os.path.abspath(directory / os.path.expanduser(text))
    if text.endswith(".whl") and os.path.isfile(path):
        return InstallSpec(name=name, kind="wheel", source=path)
    if interpreter_path := _find_interpreter(text, path):
        return InstallSpec(name=name, kind="python", source=interpreter_path)
    if "/" in text or text.endswith(".whl"):
        raise UsageError(
            f"the toolchain {name!r}: no wheel or Python there that you may use. It can be {_FORMS}"
        )
    suggestion = suggest_name(text, known_names) if known_names else ", and no tvmci.toml here names any"
    raise UsageError(f"there is no toolchain {name!r}{suggestion}. It can also be {_FORMS}")


def parse_toolchain_table(name: str, table: ToolchainTable, suite_directory: Path) -> InstallSpec:
    """Parse the suite's table [toolchains.NAME]. Raises `UsageError` if its keys do not go together."""
    sources = {
        "release": table.release,
        "wheel": table.wheel,
        "python": table.python,
        "git": table.git,
        "docker": table.docker,
        "spec": table.spec,
    }
    given_sources = {key: value for key, value in sources.items() if value}
    if len(given_sources) != 1:
        raise UsageError(f"toolchains.{name} needs exactly one of release, wheel, python, git and docker")
    [(key, value)] = given_sources.items()
    spec = parse_install_spec(f"{key}:{value}" if key in ("git", "docker") else value, suite_directory)
    if key not in (spec.kind, "spec"):
        raise UsageError(f"toolchains.{name}.{key}: {strip_credentials(value)!r} is not one")
    if spec.kind in ("python", "docker") and (table.packages or table.indexes):
        raise UsageError(f"toolchains.{name}: tvmci adds no packages to an interpreter or an image of yours")
    if spec.kind != "git" and (table.build or table.build_image):
        raise UsageError(f"toolchains.{name}: `build` and `build_image` are for a git toolchain")
    indexes = [
        index if "://" in index else os.path.abspath(suite_directory / index) for index in table.indexes
    ]
    return replace(
        spec,
        name=name,
        packages=make_wheel_paths_absolute(table.packages, suite_directory),
        indexes=indexes,
        build=table.build,
        build_image=table.build_image,
        build_env=table.env if spec.kind == "git" else {},
        base_image=table.base_image,
        cuda=table.cuda,
    )


def get_install_spec_at_revision(spec: InstallSpec, revision: str) -> InstallSpec:
    """Return `spec` for another release or commit, under the name that the command line would give it.

    Raises `UsageError` if the toolchain has no revisions, or `revision` is malformed.
    """
    if spec.kind == "git":
        parsed_spec = parse_install_spec(f"git:{spec.source}@{revision}", Path())
    elif spec.kind != "release":
        raise UsageError(f"the toolchain {spec.name} has no revisions; only releases and git: do")
    elif _RELEASE.fullmatch(revision):
        parsed_spec = parse_install_spec(revision, Path())
    else:
        raise UsageError(f"{revision!r} is not a release, such as 0.26.0")
    name = parsed_spec.name
    if is_named_by_suite(spec):
        name = f"{spec.name.partition('@')[0]}@{revision}"
    return replace(spec, name=name, source=parsed_spec.source, revision=parsed_spec.revision)


def is_named_by_suite(spec: InstallSpec) -> bool:
    """Return whether `spec`, a release or a git toolchain, has its name from a suite's [toolchains]."""
    return bool(spec.source) and not spec.name.startswith("git:") and not _RELEASE.fullmatch(spec.name)


def make_wheel_paths_absolute(requirements: Sequence[str], directory: Path) -> list[str]:
    """Return `requirements`, with those that are paths of wheels made absolute from `directory`."""
    return [
        os.path.abspath(directory / requirement)
        if requirement.endswith(".whl") and ":" not in requirement
        else requirement
        for requirement in requirements
    ]


def _parse_git_spec(text: str, name: str, directory: Path) -> InstallSpec:
    url, _, revision = text.removeprefix("git:").rpartition("@")
    if url.startswith("//"):  # the prefix was the scheme of git://host/path
        url = f"git:{url}"
    if not _GIT_REVISION.fullmatch(revision) or not _GIT_URL_START.match(url):
        raise UsageError(f"the toolchain {name!r} should look like git:URL@REV")
    if not _REMOTE_URL_START.match(url):
        url = os.path.abspath(directory / os.path.expanduser(url))
    return InstallSpec(name=name, kind="git", source=url, revision=revision)


def _find_interpreter(text: str, path: str) -> str | None:
    """Return the executable that `text` names: a file, an environment's directory, or a `python*` in PATH."""
    interpreter_path = None
    if os.path.isdir(path):
        interpreter_path = f"{path}/bin/python"
    elif "/" in text:
        interpreter_path = path
    elif text.startswith("python"):
        interpreter_path = shutil.which(text)
    if interpreter_path and os.path.isfile(interpreter_path) and os.access(interpreter_path, os.X_OK):
        return interpreter_path
    return None
