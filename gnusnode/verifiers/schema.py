"""The `schema` verifier. The grammar enforces what it can; this enforces the whole schema."""

import json
from dataclasses import dataclass, replace

from gnusnode.model.messages import ToolCall
from gnusnode.verifiers.checker_process import CheckerProcess
from gnusnode.verifiers.verifier import CheckResult, VerifierInput


@dataclass(frozen=True)
class SchemaVerifier:
    checker: CheckerProcess

    async def __call__(self, case: VerifierInput) -> CheckResult | None:
        if case.calls:
            return judge_calls([await self.arguments(call, case) for call in case.calls])
        if case.schema is not None:
            return await self.checker.check("json", case.content, json.dumps(case.schema))
        if case.named and not case.tools:
            return await self.checker.check("json", case.content)
        return None

    async def arguments(self, call: ToolCall, case: VerifierInput) -> CheckResult:
        tool = next((tool for tool in case.tools if tool.name == call.name), None)
        if tool is None:
            return CheckResult(False, f"There is no tool named {call.name}.", "unknown tool")
        schema = json.dumps({"type": "object"} | tool.parameters)
        found = await self.checker.check("json", call.arguments, schema)
        failure_kind = found.failure_kind and f"{call.name} {found.failure_kind}"
        return replace(found, detail=f"{call.name}: {found.detail}", failure_kind=failure_kind)


def judge_calls(findings: list[CheckResult]) -> CheckResult:
    """One finding for an answer, from one for each of its calls."""
    bad = [position for position, found in enumerate(findings) if not found.ok]
    if not bad:
        return CheckResult(True, " ".join(found.detail for found in findings))
    return replace(findings[bad[0]], bad_calls=frozenset(bad))
