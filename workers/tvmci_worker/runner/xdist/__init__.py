"""The parts of the `pytest` task that run in pytest-xdist's controller process."""
