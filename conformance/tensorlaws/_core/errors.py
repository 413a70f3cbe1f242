"""The error for a run that cannot start."""


class UsageError(Exception):
    """The command or the adapter is wrong, so nothing can be said about the subject."""
