"""From token bytes to text that is safe to send."""

import codecs


class Detokenizer:
    """An answer's text. It holds back half a character, and the possible start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.text = ""
        self.stopped = False
        self._stops = tuple(stop for stop in stops if stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._released = 0

    def add(self, piece: bytes) -> None:
        before = len(self.text)
        self.text += self._decoder.decode(piece)
        starts = [self.text.find(stop, max(before - len(stop) + 1, 0)) for stop in self._stops]
        if found := [start for start in starts if start >= 0]:
            self.text, self.stopped = self.text[: min(found)], True

    def release(self, *, final: bool) -> str:
        """The text that has become certain since the last call."""
        start = self._released
        while self._released < len(self.text) and (final or not self._may_stop_at(self._released)):
            self._released += 1
        return self.text[start : self._released]

    def _may_stop_at(self, index: int) -> bool:
        return any(stop.startswith(self.text[index:]) for stop in self._stops)
