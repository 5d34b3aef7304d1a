"""The one exception that attnkit adds to Python's own."""


class UnsupportedError(RuntimeError):
    """The arguments are valid, but this stage or this machine cannot do the job."""
