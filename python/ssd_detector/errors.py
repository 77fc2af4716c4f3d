"""The error for mistakes that the user can mend."""


class UserError(ValueError):
    """A wrong path, file or setting. The command line prints its one-line message and no traceback."""
