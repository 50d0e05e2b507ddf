"""The quantities that a comparison measures."""

from tvmci_worker.protocol.string_enum import StringEnum


class Metric(StringEnum):
    """A measured quantity. Lower is better for each."""

    LATENCY = "latency"  # seconds for one call of the program
    COMPILE_TIME = "compile_time"  # CPU seconds of a build, including the linker's
    PEAK_MEMORY = "peak_memory"  # peak resident bytes of a build


BUILD_METRICS = (Metric.COMPILE_TIME, Metric.PEAK_MEMORY)
