"""The errors that kernproof raises on purpose."""


class ArgumentError(ValueError):
    """An op was called with an argument that its schema refuses. Nothing has been written."""


class UsageError(ValueError):
    """A name, file or option given to the checker cannot be used."""
