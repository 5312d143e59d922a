"""The errors and the warning that nbrollout raises."""


class WorkerError(RuntimeError):
    """Your code raised in a worker. The text says where; the original exception is `__cause__`."""

    __module__ = "nbrollout"


class WorkerDied(WorkerError):
    """A worker's process ended, and replacing it did not help."""

    __module__ = "nbrollout"


class WorkerTimeout(WorkerError):
    """One call of an env or a policy took longer than `timeout`."""

    __module__ = "nbrollout"


class TransferError(TypeError):
    """Something can't be sent between processes. The text names the variable and the way to it."""

    __module__ = "nbrollout"


class WorkerWarning(RuntimeWarning):
    """The work went on, but not as planned: a worker was replaced, or a slower route was taken."""

    __module__ = "nbrollout"
