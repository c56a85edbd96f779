"""The `tool_dry_run` verifier: a call's arguments against its schema, then the operator's test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gnusnode.model.messages import ToolCall
from gnusnode.verifiers.command import Commands
from gnusnode.verifiers.schema import SchemaVerifier, judge_calls
from gnusnode.verifiers.verifier import Case, Finding


@dataclass(frozen=True)
class ToolDryRun:
    schema: SchemaVerifier
    commands: Commands
    dry_runs: Mapping[str, Sequence[str]]

    async def __call__(self, case: Case) -> Finding | None:
        if not case.calls:
            return None
        return judge_calls([await self._try(call, case) for call in case.calls])

    async def _try(self, call: ToolCall, case: Case) -> Finding:
        found = await self.schema.arguments(call, case)
        command = self.dry_runs.get(call.name)
        if not found.ok or not command:
            return found
        return await self.commands.run(f"The dry run of {call.name}", command, call.arguments)
