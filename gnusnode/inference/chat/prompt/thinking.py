"""Thinking models: how one marks its thought, and how it is told whether to think."""

from dataclasses import dataclass, replace

from gnusnode.inference.chat.prompt.rules import Rules, string

MAX_GAP = 8  # whitespace between a thought and the answer


@dataclass(frozen=True)
class ThoughtMarks:
    """The text around a thought. With no `opening`, the prompt has begun the thought already."""

    opening: str
    closing: str
    skip: str  # written after the opening, it ends the thought before it starts

    def rule(self, rules: Rules) -> str:
        thought = f"{rules.literal(self.opening)} {rules.until(self.closing)}"
        return f"({thought} /[ \\n]{{1,{MAX_GAP}}}/?){'?' if self.opening else ''}"

    @property
    def starts(self) -> list[str]:
        """Expressions for how an answer must not start, lest it be taken for a thought."""
        return [string(self.opening)] if self.opening else []

    def after(self, prompt: str) -> "ThoughtMarks | None":
        """What is left for the model to write. None if the prompt has closed the thought."""
        if prompt.rstrip().endswith(self.closing):
            return None
        return replace(self, opening="") if prompt.rstrip().endswith(self.opening.strip()) else self

    def skipped(self, prompt: str) -> str:
        """The prompt, with an empty thought at its end."""
        left = self.after(prompt)
        return prompt if left is None else prompt + left.opening + self.skip

    def removed_from(self, text: str) -> str:
        """The text without the marks of any thought, nor the whitespace after them."""
        for mark in self.opening.strip(), self.closing:
            first, *rest = text.split(mark)
            text = first + "".join(part.lstrip() for part in rest)
        return text


_KNOWN = (
    ThoughtMarks("<think>", "</think>", "\n\n</think>\n\n"),
    ThoughtMarks("<|channel>thought\n", "<channel|>", "<channel|>"),
    ThoughtMarks("[THINK]", "[/THINK]", "[/THINK]"),
    ThoughtMarks("<seed:think>", "</seed:think>", "</seed:think>"),
)


def thought_marks(source: str) -> ThoughtMarks | None:
    """The marks that a chat template mentions. None if the model does not think."""
    return next((m for m in _KNOWN if m.closing in source or m.opening in source), None)


class ThoughtParser:
    """Splits an answer's text, as it comes, into the thought and the rest."""

    def __init__(self, marks: ThoughtMarks | None) -> None:
        self._marks = marks  # until the thought is over
        self._inside = False
        self._held = ""
        self._trims = False  # whitespace that starts the thought, or the text after it

    def feed(self, text: str) -> tuple[str, str]:
        self._held += text
        thought = self._read_thought(self._marks) if self._marks else ""
        return thought, "" if self._marks else self._take(len(self._held))

    def finish(self) -> tuple[str, str]:
        """What was held back, now that the answer has ended."""
        held, self._held = self._held, ""
        return (held.rstrip(), "") if self._inside else ("", held)

    def _read_thought(self, marks: ThoughtMarks) -> str:
        if not self._inside:
            if not self._held.startswith(marks.opening):
                self._marks = marks if marks.opening.startswith(self._held) else None
                return ""
            self._held = self._held.removeprefix(marks.opening)
            self._inside = self._trims = True
        thought, closed, rest = self._held.partition(marks.closing)
        if not closed:
            return self._take(certain_length(self._held, marks.closing))
        thought = self._take(len(thought.rstrip()))
        self._held, self._marks, self._inside, self._trims = rest, None, False, True
        return thought

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        if self._trims:
            taken = taken.lstrip()
            self._trims = not taken
        return taken


def certain_length(text: str, marker: str) -> int:
    """How much of the text comes before any marker, or start of one, and the space before that."""
    end = text.find(marker)
    if end < 0:
        starts = range(max(len(text) - len(marker), 0), len(text) + 1)
        end = next(start for start in starts if marker.startswith(text[start:]))
    return len(text[:end].rstrip())
