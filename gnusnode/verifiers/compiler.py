"""The `compiler` verifier: built-in parsers, then the operator's commands, on each code block."""

from collections.abc import Mapping
from dataclasses import dataclass

from gnusnode.verifiers.checker_process import CheckerProcess, Language
from gnusnode.verifiers.code_blocks import CodeBlock, canonical, find_blocks, language_asked
from gnusnode.verifiers.command_runner import CommandRunner
from gnusnode.verifiers.settings import CompilerSettings
from gnusnode.verifiers.verifier import CheckResult, VerifierInput

MAX_BLOCKS = 16
BUILT_IN: Mapping[str, Language] = {"python": "python", "json": "json", "sql": "sql"}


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
