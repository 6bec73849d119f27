"""Shorten text for a person to read, in any layer."""

import re

CUT = " ..."
_LONGEST_QUOTED = 300


def shortened(text: str, most: int = _LONGEST_QUOTED) -> str:
    """Cut text to at most this many characters, after a whole word, and mark the cut.

    Only a first word that is too long by itself is split, since nothing would be left otherwise.
    """
    if len(text) <= most:
        return text
    room = max(most - len(CUT), 1)
    whole_words = re.match(r"(?s)(.*\S)\s", text[: room + 1])
    return (whole_words[1] if whole_words else text[:room]) + CUT
