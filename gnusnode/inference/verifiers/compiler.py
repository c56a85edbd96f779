"""The `compiler` verifier: built-in parsers, then the operator's commands, on each code block."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gnusnode.inference.verifiers.checker_process import CheckerProcess, Language
from gnusnode.inference.verifiers.command_runner import CommandRunner
from gnusnode.inference.verifiers.settings import CompilerSettings
from gnusnode.inference.verifiers.verifier import CheckResult, VerifierInput

MAX_BLOCKS = 16
BUILT_IN: Mapping[str, Language] = {"python": "python", "json": "json", "sql": "sql"}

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


@dataclass(frozen=True)
class Compiler:
    """Checks that the code in an answer compiles."""

    checker: CheckerProcess
    commands: CommandRunner
    compilers: Mapping[str, CompilerSettings]

    async def __call__(self, answer: VerifierInput) -> CheckResult | None:
        if answer.calls and not answer.content.strip():
            return None
        prompt = "\n".join(each.content for each in answer.messages if each.role != "assistant")
        blocks = _blocks(answer.content, prompt)
        if not blocks:
            return await self._unmarked(answer.content, prompt) if answer.named else None
        if len(blocks) > MAX_BLOCKS:
            return CheckResult.unchecked(f"the answer has more than {MAX_BLOCKS} code blocks")
        passed: list[str] = []
        for block in blocks:
            for result in await self._check(block, prompt):
                if not result.ok:
                    return result
                passed.append(result.detail)
        if passed:
            return CheckResult(True, " ".join(dict.fromkeys(passed)))
        language = blocks[0].language or "this language"
        unchecked = CheckResult.unchecked(f"`verify.compilers` has no command for {language}")
        return unchecked if answer.named else None

    async def _unmarked(self, content: str, prompt: str) -> CheckResult:
        """The request expects code, and nothing marks the answer as such. It may still be."""
        language = language_asked(prompt)
        results = await self._check(CodeBlock(language, content), prompt) if content.strip() else []
        if results and all(result.ok for result in results):
            return results[-1]
        wanted = f"{language} code".strip()
        return CheckResult(
            False, f"It is not valid {wanted}. Reply with {wanted} only.", f"no {wanted}"
        )

    async def _check(self, block: CodeBlock, prompt: str) -> list[CheckResult]:
        """Each check for the block's language, up to the first that fails."""
        results = []
        if language := BUILT_IN.get(block.language):
            context = prompt if language == "sql" else ""
            results.append(await self.checker.check(language, block.code, context))
        for name, compiler in self.compilers.items():
            applies = block.language in map(canonical, compiler.languages or (name,))
            if applies and compiler.command and all(result.ok for result in results):
                results.append(await self.commands.run(name, compiler.command, block.code))
        return results


def _blocks(content: str, prompt: str) -> list[CodeBlock]:
    blocks = find_blocks(content)
    if blocks and not any(block.language for block in blocks):
        return [blocks[0]._replace(language=language_asked(prompt))]
    return blocks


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
