"""The Docker client, and unprivileged containers that run as the calling user.

The Docker SDK is slow to import, so other modules import this one only when they need a container.
"""

import asyncio
import contextlib
import functools
import getpass
import os
import re
import runpy
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import docker
from docker.types import LogConfig, Mount

from tvmci_worker.host.commands import wrap_with_watchdog
from tvmci_worker.protocol.errors import InfrastructureError

IMAGE_FILES_DIRECTORY = Path(__file__).with_name("images")  # a link to the repository's docker/
_ENTRYPOINT_PATH = "/opt/tvmci-host/entrypoint.py"
_CONTAINER_LABEL = "tvmci"
_MAX_DOCKER_ID = 2**31 - 1  # the largest uid or gid that Docker accepts
_API_TIMEOUT_S = 600
_MAX_VERSION_LENGTH = 9
_CHUNK_BYTES = 4_096

# The Docker SDK has no type annotations.
type DockerClient = Any
type Container = Any
type BindMount = Any


@contextlib.contextmanager
def translate_docker_errors(action: str) -> Iterator[None]:
    """Turn the SDK's errors in the block into an `InfrastructureError` that says "Docker cannot `action`"."""
    try:
        yield
    except (docker.errors.DockerException, OSError) as error:
        reason = getattr(error, "explanation", None) or error
        raise InfrastructureError(f"Docker cannot {action}: {reason}") from None


@functools.cache
def get_docker_client() -> DockerClient:
    """Return the process's client. Raises `InfrastructureError` if the daemon is unreachable."""
    try:
        client = docker.from_env(timeout=_API_TIMEOUT_S)
    except docker.errors.DockerException as error:
        address = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")
        remedy = "join the docker group" if "Permission" in str(error) else "start it, or set DOCKER_HOST"
        raise InfrastructureError(f"cannot reach the Docker daemon at {address}; {remedy}") from None
    # A killed driver may have left containers that it had created and not yet started.
    with contextlib.suppress(docker.errors.APIError):
        client.containers.prune({"label": _CONTAINER_LABEL, "until": "10m"})
    return client


def get_docker_version() -> str:
    """Return the engine's version. Raises `InfrastructureError` if the daemon is unreachable."""
    return str(get_docker_client().version()["Version"])


def find_image(name: str) -> str | None:
    """Return the id of the image `name`, if the engine has it. tvmci never pulls an image."""
    with translate_docker_errors(f"look for the image {name}"):
        try:
            return str(get_docker_client().api.inspect_image(name)["Id"])
        except docker.errors.ImageNotFound:
            return None


def require_image(name: str) -> str:
    """Return the id of the image `name`. Raises `InfrastructureError` if the engine lacks it."""
    image_id = find_image(name)
    if not image_id:
        raise InfrastructureError(f"Docker has no image {name}; get it with `docker pull {name}`")
    return image_id


def create_bind_mount(source: Path | str, target: Path | str, *, writable: bool = False) -> BindMount:
    """Describe a mount of this machine's `source` at `target` in a container."""
    return Mount(str(target), str(source), type="bind", read_only=not writable)


def create_container(
    image: str,
    command: Sequence[str],
    *,
    env: Mapping[str, str],
    mounts: Sequence[BindMount],
    state_directory: Path,
    user_home: str,
    **docker_options: Any,
) -> Container:
    """Create a container that runs as the calling user, has no capabilities, and is removed when it stops.

    Its account files go in `state_directory`, which must outlive it. `user_home` is a path in the container.
    Raises `InfrastructureError`.
    """
    user_name = _get_user_name()
    ids = [os.getuid(), os.getgid(), *os.getgroups()]
    env = {**env, "USER": user_name, "TVMCI_USER_HOME": user_home}
    mounts = [
        *mounts,
        create_bind_mount(IMAGE_FILES_DIRECTORY.resolve() / "entrypoint.py", _ENTRYPOINT_PATH),
        *_create_account_mounts(state_directory / "user", user_name, ids, user_home),
    ]
    if max(ids) <= _MAX_DOCKER_ID:
        uid, gid, *other_gids = ids
        docker_options.update(user=f"{uid}:{gid}", group_add=list(map(str, other_gids)))
    else:  # the entrypoint switches to the ids, and loses these capabilities as it does
        docker_options.update(user="0:0", cap_add=["SETUID", "SETGID"])
        env["TVMCI_IDS"] = " ".join(map(str, ids))
    with translate_docker_errors("create a container"):
        return get_docker_client().containers.create(
            image,
            list(command),
            entrypoint=["python3", "-I", "-S", _ENTRYPOINT_PATH],
            environment=env,
            mounts=mounts,
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            healthcheck={"test": ["NONE"]},
            log_config=LogConfig(type="none"),
            auto_remove=True,
            labels={_CONTAINER_LABEL: str(os.getpid())},
            use_config_proxy=False,  # a proxy's URL can hold a password
            **docker_options,
        )


def kill_container(container: Container) -> None:
    """Kill and remove `container`, unless it has already stopped and removed itself."""
    with contextlib.suppress(docker.errors.DockerException, OSError):
        container.remove(force=True, v=True)


async def run_in_container(
    image: str,
    command: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: Path,
    writable_paths: Sequence[Path],
    readonly_paths: Sequence[Path] = (),
) -> None:
    """Run `command` in a container that ends when the command or tvmci does. The exit code is ignored.

    The container sees `writable_paths` and `readonly_paths` at the same paths as this machine does.
    """
    mounts = [create_bind_mount(path, path, writable=True) for path in writable_paths]
    mounts += [create_bind_mount(path, path) for path in readonly_paths]
    with tempfile.TemporaryDirectory() as state_directory:
        container = create_container(
            image,
            wrap_with_watchdog(command, shell="sh"),
            env=env,
            mounts=mounts,
            state_directory=Path(state_directory),
            user_home="/tmp",
            working_dir=str(cwd),
            stdin_open=True,
        )
        try:
            with translate_docker_errors("start a container"):
                stream = container.attach_socket(params={"stdin": 1, "stdout": 1, "stream": 1})
                container.start()
            # The response owns the stream. Left open, it prints a traceback when it is collected.
            with stream._response, socket.socket(fileno=os.dup(stream.fileno())) as connection:
                connection.setblocking(False)
                while await asyncio.get_running_loop().sock_recv(connection, _CHUNK_BYTES):
                    pass
        finally:
            kill_container(container)


async def detect_python_version(image: str) -> str:
    """Return the MAJOR.MINOR of `python3` in `image`. Raises `InfrastructureError` if it is before 3.10."""
    with tempfile.NamedTemporaryFile("r") as version_file:
        code = f"import sys; print(*sys.version_info[:2], sep='.', file=open({version_file.name!r}, 'w'))"
        await run_in_container(
            image, ["python3", "-c", code], env={}, cwd=Path("/"), writable_paths=[Path(version_file.name)]
        )
        version = version_file.read(_MAX_VERSION_LENGTH).strip()
    if not re.fullmatch(r"3\.[1-9]\d", version):
        raise InfrastructureError("the base or build image needs python3, at version 3.10 or later")
    return version


def _create_account_mounts(
    directory: Path, user_name: str, ids: list[int], user_home: str
) -> list[BindMount]:
    """Write a passwd and a group file that name the user, in the new `directory`, and return their mounts."""
    add_account = runpy.run_path(str(IMAGE_FILES_DIRECTORY / "entrypoint.py"))["accounts"]
    passwd, group = add_account("root:x:0:0::/root:/bin/sh", "root:x:0:", user_name, ids, user_home)
    directory.mkdir()
    (directory / "passwd").write_text(passwd)
    (directory / "group").write_text(group)
    return [
        create_bind_mount(directory, "/user"),  # in place of the writable volume of tvmci's images
        create_bind_mount(directory / "passwd", "/etc/passwd"),
        create_bind_mount(directory / "group", "/etc/group"),
    ]


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a uid without an account
        return "user"
