"""Text from a model or a peer, made safe to print."""

import re

# Control characters but tab and newline, and those that reorder what is shown.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """The text with its control characters escaped."""
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
