"""Runs a command as the container's numeric user, with a name, a home, and no way back to root.

    docker run --init --user "$(id -u):$(id -g)" --env USER IMAGE COMMAND...

Docker takes ids only up to 2147483647. For a larger one, start as root with TVMCI_IDS="UID GID [GID...]".
This needs nothing but Python 3.10.
"""

import ctypes
import os
import re
import signal
import sys
from pathlib import Path
from typing import NoReturn

_PR_SET_NO_NEW_PRIVS = 38
_SI_KERNEL = 0x80


def accounts(passwd: str, group: str, name: str, ids: list[int], home: str) -> tuple[str, str]:
    """The two files, with the user in them. `ids` is the uid, the gid, and any further groups."""
    uid, *gids = ids
    users = [line.split(":") for line in passwd.splitlines() if line.count(":") >= 6]
    name = re.sub(r"[:\n]", "_", name) or next((user[0] for user in users if user[2] == str(uid)), "user")
    others = [":".join(user) for user in users if user[0] != name and user[2] != str(uid)]
    groups = {fields[2]: fields[0] for line in group.splitlines() if len(fields := line.split(":")) >= 3}
    added = [f"group{gid}:x:{gid}:" for gid in dict.fromkeys(gids) if str(gid) not in groups]
    own = f"{name}:x:{uid}:{gids[0]}::{home}:/bin/sh"
    return "\n".join([own, *others, ""]), "\n".join([*group.splitlines(), *added, ""])


def _become_user() -> None:
    if ids := list(map(int, os.environ.pop("TVMCI_IDS", "").split())):
        os.setgroups(ids[2:])
        os.setgid(ids[1])
        os.setuid(ids[0])
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)

    # In tvmci's images these are links into a volume, which is writable even under --read-only.
    paths = [Path(name).resolve() for name in ("/etc/passwd", "/etc/group")]
    home = os.environ.pop("TVMCI_USER_HOME", "/user/home")
    before = [path.read_text() for path in paths]
    ids = [os.getuid(), os.getgid(), *os.getgroups()]
    after = accounts(before[0], before[1], os.environ.get("USER", ""), ids, home)
    for path, old, new in zip(paths, before, after, strict=True):
        if new != old:
            path.unlink()
            path.write_text(new)
            path.chmod(0o444)
    os.makedirs(home, exist_ok=True)
    name = after[0].partition(":")[0]
    os.environ.update(HOME=home, USER=name, LOGNAME=name)


def _execute(command: list[str]) -> NoReturn:
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and that would be inherited
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _be_init(command: list[str]) -> NoReturn:
    """Process 1 gets no signal that it does not handle, so without --init the command cannot be process 1."""
    signals = signal.valid_signals()
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    if (child := os.fork()) == 0:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        _execute(command)
    while True:
        received = signal.sigwaitinfo(signals)
        if received.si_signo != signal.SIGCHLD:
            if received.si_code != _SI_KERNEL:  # a terminal's signals reach the command by themselves
                os.kill(child, received.si_signo)
            continue
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    _become_user()
    is_init = os.environ.pop("TVMCI_IS_INIT", "")  # the command can take process 1's duties itself
    (_be_init if os.getpid() == 1 and not is_init else _execute)(sys.argv[1:] or ["sh"])
