"""The kinds of `KeyboardInterrupt` that front ends and backends exchange."""


class TerminationSignal(KeyboardInterrupt):
    """What the command line raises on SIGTERM or SIGHUP.

    It stops work in this process, as Ctrl-C does. Unlike Ctrl-C, it leaves a run on a cluster going.
    """

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class RunInterrupted(KeyboardInterrupt):
    """The run `run_id` was stopped in order, and has kept the results that it had finished."""

    def __init__(self, run_id: int) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"run {self.run_id} was interrupted; its finished results are stored"
