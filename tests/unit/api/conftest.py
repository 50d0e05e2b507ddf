import pytest

from tests.support.fake_backend import install_fake_backend
from tests.support.samples import write_file


@pytest.fixture
def backend(monkeypatch):
    """The API's backend, in a working directory with the workload w.py."""
    write_file("w.py", "")
    return install_fake_backend(monkeypatch)
