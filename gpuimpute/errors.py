"""The exceptions and warnings that users can act on."""


class GpuImputeError(Exception):
    """A failure that the message explains in one line. The command exits with status 2."""


class InputError(GpuImputeError, ValueError):
    """A table, file or setting that cannot be used as given."""


class UnknownOptionError(InputError, TypeError):
    """A keyword that a function does not take, which Python itself calls a TypeError."""


class DeviceError(GpuImputeError, RuntimeError):
    """The device that was asked for cannot be used."""


class MemoryLimitError(GpuImputeError, MemoryError):
    """The job does not fit in the memory at hand."""


class GpuImputeWarning(UserWarning):
    """The result stands, but not all of it is what the user may expect."""
