"""The `tool_dry_run` verifier: a call's arguments against its schema, then the operator's test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gnusnode.inference.model.messages import ToolCall
from gnusnode.inference.verifiers.command_runner import CommandRunner
from gnusnode.inference.verifiers.schema import SchemaVerifier, judge_calls
from gnusnode.inference.verifiers.verifier import CheckResult, VerifierInput


@dataclass(frozen=True)
class ToolDryRun:
    """Checks each tool call without running the tool."""

    schema: SchemaVerifier
    commands: CommandRunner
    dry_runs: Mapping[str, Sequence[str]]

    async def __call__(self, answer: VerifierInput) -> CheckResult | None:
        if not answer.calls:
            return None
        return judge_calls([await self._try(call, answer) for call in answer.calls])

    async def _try(self, call: ToolCall, answer: VerifierInput) -> CheckResult:
        result = await self.schema.arguments(call, answer)
        command = self.dry_runs.get(call.name)
        if result.rejects or not command:
            return result
        tried = await self.commands.run(f"The dry run of {call.name}", command, call.arguments)
        return result if tried.ok and not result.ok else tried
