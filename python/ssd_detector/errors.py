"""The error for mistakes that the user can mend, and the form in which a user's own text is shown."""

import re

# Control characters, line separators, overrides of the text's direction, and the bytes of a name that is not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(ValueError):
    """A wrong path, file or setting. The command line prints its one-line message and no traceback."""


def printable(text: object) -> str:
    r"""One line of valid Unicode that cannot steer a terminal. Anything else is spelled out, as in ``\x1b``."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1].replace(r"\udc", r"\x"), str(text))
