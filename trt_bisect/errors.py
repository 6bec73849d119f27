"""The error that users catch."""


class BisectError(Exception):
    """Something that the user can fix. The message names the cause and the remedy."""
