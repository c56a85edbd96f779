"""The `schema` verifier. The grammar enforces what it can; this enforces the whole schema."""

import json
from dataclasses import dataclass, replace

from gnusnode.inference.model.messages import Schema, ToolCall, is_json
from gnusnode.inference.verifiers.checker_process import CheckerProcess
from gnusnode.inference.verifiers.verifier import CheckResult, VerifierInput


@dataclass(frozen=True)
class SchemaVerifier:
    """Validates an answer's JSON, or its tool calls' arguments."""

    checker: CheckerProcess

    async def __call__(self, answer: VerifierInput) -> CheckResult | None:
        if answer.calls:
            return judge_calls([await self.arguments(call, answer) for call in answer.calls])
        if answer.schema is not None:
            return await self._validate(answer.content, answer.schema)
        if answer.named and not answer.tools:
            return await self.checker.check("json", answer.content)
        return None

    async def arguments(self, call: ToolCall, answer: VerifierInput) -> CheckResult:
        tool = next((tool for tool in answer.tools if tool.name == call.name), None)
        if tool is None:
            return CheckResult(False, f"There is no tool named {call.name}.", "unknown tool")
        result = await self._validate(call.arguments, {"type": "object"} | tool.parameters)
        failure_kind = result.failure_kind and f"{call.name} {result.failure_kind}"
        return replace(result, detail=f"{call.name}: {result.detail}", failure_kind=failure_kind)

    async def _validate(self, text: str, schema: Schema) -> CheckResult:
        """If the check cannot run, whole JSON stands: the grammar has enforced what it could."""
        result = await self.checker.check("json", text, json.dumps(schema))
        could_not_run = not (result.ok or result.failure_kind)
        return replace(result, advisory=could_not_run and is_json(text))


def judge_calls(results: list[CheckResult]) -> CheckResult:
    """One result for an answer, from the results of its calls."""
    if bad := [position for position, result in enumerate(results) if result.rejects]:
        return replace(results[bad[0]], bad_calls=frozenset(bad))
    passed = CheckResult(True, " ".join(result.detail for result in results))
    return next((result for result in results if not result.ok), passed)
