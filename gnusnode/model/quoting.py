"""Keeps a client's text from spelling a control token.

Wherever it spells one, the first character is swapped for a stand-in that no client can guess. The
rendered prompt is cut at the control tokens that remain, and each piece is tokenized as plain text
with its characters put back.
"""

import re
import secrets
from collections.abc import Collection
from typing import Any


class Quoting:
    """Hides the spellings of control tokens from the tokenizer, and brings them back."""

    def __init__(self, controls: Collection[str]) -> None:
        longest_first = sorted(filter(None, controls), key=len, reverse=True)
        spellings = "|".join(map(re.escape, longest_first)) or "(?!)"
        self.control = re.compile(f"({spellings})")
        self._starts = {text[:end] for text in controls for end in range(1, len(text))}
        self._longest = max(map(len, controls), default=0)
        # Digits pass unchanged through tojson, trim and changes of case.
        self._mark = str(10**30 + secrets.randbelow(10**30))
        self._stand_in = re.compile(self._mark + "([0-9]{7})")

    def hide(self, value: Any) -> Any:
        """A copy of JSON-like data, in which no string spells a control token."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return self._hide_text(value) if isinstance(value, str) else value

    def is_in(self, text: str) -> bool:
        return self._mark in text

    def restore(self, text: str) -> str:
        return self._stand_in.sub(lambda match: chr(int(match[1])), text)

    def _hide_text(self, text: str) -> str:
        places = set()
        match = self.control.search(text)
        while match:
            places.add(match.start())
            match = self.control.search(text, match.start() + 1)
        # Whatever the template writes next could finish a spelling that this text ends with.
        end = len(text.rstrip())
        places |= {
            i for i in range(max(0, end - self._longest), end) if text[i:end] in self._starts
        }
        parts, start = [], 0
        for place in sorted(places):
            parts += [text[start:place], f"{self._mark}{ord(text[place]):07}"]
            start = place + 1
        return "".join([*parts, text[start:]])
