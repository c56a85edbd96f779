"""The `schema` verifier. The grammar enforces what it can; this enforces the whole schema."""

import json
from dataclasses import dataclass, replace

from gnusnode.model.messages import ToolCall
from gnusnode.verifiers.checker_process import CheckerProcess
from gnusnode.verifiers.verifier import CheckResult, VerifierInput


@dataclass(frozen=True)
class SchemaVerifier:
    """Validates an answer's JSON, or its tool calls' arguments."""

    checker: CheckerProcess

    async def __call__(self, answer: VerifierInput) -> CheckResult | None:
        if answer.calls:
            return judge_calls([await self.arguments(call, answer) for call in answer.calls])
        if answer.schema is not None:
            return await self.checker.check("json", answer.content, json.dumps(answer.schema))
        if answer.named and not answer.tools:
            return await self.checker.check("json", answer.content)
        return None

    async def arguments(self, call: ToolCall, answer: VerifierInput) -> CheckResult:
        tool = next((tool for tool in answer.tools if tool.name == call.name), None)
        if tool is None:
            return CheckResult(False, f"There is no tool named {call.name}.", "unknown tool")
        schema = json.dumps({"type": "object"} | tool.parameters)
        result = await self.checker.check("json", call.arguments, schema)
        failure_kind = result.failure_kind and f"{call.name} {result.failure_kind}"
        return replace(result, detail=f"{call.name}: {result.detail}", failure_kind=failure_kind)


def judge_calls(results: list[CheckResult]) -> CheckResult:
    """One result for an answer, from the results of its calls."""
    bad = [position for position, result in enumerate(results) if not result.ok]
    if not bad:
        return CheckResult(True, " ".join(result.detail for result in results))
    return replace(results[bad[0]], bad_calls=frozenset(bad))
