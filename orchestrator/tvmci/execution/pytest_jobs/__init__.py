"""Runs a pytest suite's tests as jobs.

A *session* is one task that runs pytest-xdist on a worker, with one process for each leased core. It decides
nothing: it reports events, and the driver replies with the tests that each process runs next.

- `runner`: the `JobRunner` for tests, which joins the results of a comparison's sides.
- `session_pool`: starts and replaces the sessions of one toolchain and device class.
- `session`: handles the events of one session.
- `scheduler`: chooses the next tests for a process.
- `result_tracker`: retries failed tests, and decides each test's final result.
"""
