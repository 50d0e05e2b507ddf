"""The exceptions that the driver, hosts and the runner share. The type says who owns the failure."""


class InfrastructureError(Exception):
    """Neither TVM nor the user caused the failure, so another attempt may succeed."""

    worker: str = ""  # on a cluster, the name of the worker where it happened


class BlobMissingError(InfrastructureError):
    """A blob that a task needs is damaged or is no longer in the cache."""

    def __init__(self, digest: str) -> None:
        super().__init__(digest)  # `args` must match the signature, for pickling
        self.digest = digest

    def __str__(self) -> str:
        return f"the blob {self.digest[:12]} was damaged, or left the cache, while a job needed it"


class UnschedulableError(InfrastructureError):
    """No worker or board satisfies a task's requirements."""


class UsageError(Exception):
    """An argument or one of the user's files is invalid."""
