"""Find the code in an answer, and its language."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_ALIASES = {
    "py": "python",
    "python3": "python",
    "sqlite": "sql",
    "sqlite3": "sql",
    "js": "javascript",
    "ts": "typescript",
    "sh": "bash",
    "shell": "bash",
    "c++": "cpp",
    "rs": "rust",
    "golang": "go",
}
_FENCE = re.compile(r"[ \t]{0,16}(`{3,}|~{3,})[ \t]*([\w+#.-]*)")
_LOOKS_LIKE = {
    "sql": re.compile(r"\s*(SELECT|WITH|INSERT|UPDATE|DELETE|CREATE|ALTER|DROP|select)\s"),
    "python": re.compile(r"\s*(def \w|async def |class \w|import \w|from [\w.]+ import |@\w)"),
    "json": re.compile(r'\s*(\{\s*["}]|\[\s*[\[{"])'),
}
_ASKS_FOR = {
    "sql": re.compile(r"\bsql(ite)?\b|\bcreate table\b"),
    "python": re.compile(r"\bpython3?\b"),
    "json": re.compile(r"\bjson\b"),
}


class CodeBlock(NamedTuple):
    """A piece of code from an answer, and its language."""

    language: str  # empty if nothing tells
    code: str


def canonical(language: str) -> str:
    return _ALIASES.get(language.lower(), language.lower())


def find_blocks(answer: str) -> list[CodeBlock]:
    """The fenced blocks; with no fence, the whole answer if it starts as code does."""
    fenced = [block for block in _fenced(answer) if not block.code.lstrip().startswith(">>>")]
    # Beside labelled blocks, a bare one is nearly always a program's output.
    if labelled := [block for block in fenced if block.language]:
        return labelled
    if fenced:
        return [CodeBlock(_looks_like(block.code), block.code) for block in fenced]
    language = _looks_like(answer)
    return [CodeBlock(language, answer)] if language else []


def language_asked(prompt: str) -> str:
    """That of the prompt's own code, else one that it names; empty if neither."""
    if quoted := next((block for block in _fenced(prompt) if block.language), None):
        return quoted.language
    words = prompt.lower()
    return next((name for name, asks in _ASKS_FOR.items() if asks.search(words)), "")


def _looks_like(code: str) -> str:
    return next((name for name, start in _LOOKS_LIKE.items() if start.match(code)), "")


def _fenced(text: str) -> Iterator[CodeBlock]:
    fence, language = "", ""
    lines: list[str] = []
    for line in text.splitlines(keepends=True):
        mark = _FENCE.fullmatch(line.rstrip())
        if mark and not fence:
            fence, language, lines = mark[1], canonical(mark[2]), []
        elif mark and mark[1].startswith(fence) and not mark[2]:
            yield CodeBlock(language, "".join(lines))
            fence = ""
        elif fence:
            lines.append(line)
    if fence and any(map(str.strip, lines)):  # cut short
        yield CodeBlock(language, "".join(lines))
