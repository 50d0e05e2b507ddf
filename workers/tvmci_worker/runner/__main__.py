"""The entry point of a sandbox: `python -c "import runpy; runpy.run_path(THIS_FILE)" ROLE`.

`tvmci_worker` is not installed in the toolchain, so it is loaded from this file's location. Its parent
directory must stay off `sys.path`: that may be tvmci's own site-packages, which holds another TVM.
"""

import importlib.util
import sys
from pathlib import Path


def register_package() -> None:
    """Make `tvmci_worker` importable without changing what else can be imported."""
    spec = importlib.util.spec_from_file_location("tvmci_worker", Path(__file__).parents[1] / "__init__.py")
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)


register_package()
# `-c` adds the working directory as an empty entry, and tasks write files there.
sys.path[:] = [entry for entry in sys.path if entry]

from tvmci_worker.protocol.messages import SandboxRole  # noqa: E402
from tvmci_worker.runner.server import run_server  # noqa: E402

run_server(SandboxRole(sys.argv[1]))
