"""Checking a draft's Python syntax. The code is parsed and never run."""

import ast
import re

MAX_CHARACTERS = 2000  # beyond this, parsing would cost more than a rejected row

_OPEN_FENCE = re.compile(r"```(?:python3?|py)\n((?:(?!```).)*)\Z", re.DOTALL)
_ESCAPE = re.compile(r"\\.")
_ALLOW_INCOMPLETE = 0x4000 | 0x200  # as `codeop` asks, which is not safe on threads
_UNFINISHED = ("incomplete input", "never closed", "unterminated triple", "expected an indented")


def breaks_python(answer: str, addition: str) -> bool:
    """Whether `addition` ends a line that is the first error in the answer's open code block."""
    block = _OPEN_FENCE.search(answer + addition)
    if not block or len(block[1]) > MAX_CHARACTERS:
        return False
    lines = block[1].rpartition("\n")[0]
    return not _may_go_on(lines) and _may_go_on(lines.rpartition("\n")[0])


def _may_go_on(code: str) -> bool:
    # An odd escape would make the parser print a warning that quotes the answer.
    source = _ESCAPE.sub("__", code) + "\n"
    try:
        compile(source, "<draft>", "exec", ast.PyCF_ONLY_AST | _ALLOW_INCOMPLETE, dont_inherit=True)
    except SyntaxError as error:
        return any(sign in error.msg for sign in _UNFINISHED)
    except (ValueError, MemoryError, RecursionError):
        return False
    return True
