"""Shows tools, calls and results to a model whose template knows none of them."""

from collections.abc import Sequence

from gnusnode.engine.dialect import PLAIN
from gnusnode.model.messages import Message, Tool


def with_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation in system, user and assistant turns alone."""
    turns = [
        Message("user", f"Result: {m.content}")
        if m.role == "tool"
        else Message(m.role, m.content + (PLAIN.spell(m.tool_calls) if m.tool_calls else ""))
        for m in messages
    ]
    if not tools:
        return turns
    guide = "Tools:\n" + "\n".join(
        f"{t.name}({', '.join(t.parameters.get('properties', {}))}): {t.description}" for t in tools
    )
    if turns[0].role == "system":
        return [Message("system", f"{turns[0].content}\n\n{guide}"), *turns[1:]]
    return [Message("system", guide), *turns]
