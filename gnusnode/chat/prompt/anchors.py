"""What, beyond its last few tokens, says how an answer will go. Each is a kind of §24.7."""

import json

from gnusnode.chat.job import Job
from gnusnode.constants import Role
from gnusnode.model.messages import Message
from gnusnode.vtg.types import Anchor, EdgeKind

MAX_INSTRUCTION = 200


def anchors_for(job: Job, role: Role) -> tuple[Anchor, ...]:
    """The most telling anchor, if any. None depends on the system prompt, as the family does."""
    if tools := _tools_that_answered(job.messages):
        return (Anchor(EdgeKind.WORKFLOW_TRANSITION, json.dumps(tools)),)
    if job.tools and job.tool_choice != "none":
        offered = [job.named_tool] if job.named_tool else sorted(tool.name for tool in job.tools)
        return (Anchor(EdgeKind.TOOL_CALL_FRAGMENT, json.dumps(offered)),)
    if job.schema is not None:
        return (Anchor(EdgeKind.SCHEMA_SEGMENT, json.dumps(job.schema)),)
    question = next((each.content for each in reversed(job.messages) if each.role == "user"), "")
    if role == "code" and "```" in question:
        return (Anchor(EdgeKind.CODE_PATCH_BLOCK, _instruction(question)),)
    if role == "synthesizer":
        return (Anchor(EdgeKind.SYNTHESIS_MOVE, _instruction(question)),)
    return ()


def _tools_that_answered(messages: tuple[Message, ...]) -> list[str]:
    """The tools whose results end the conversation."""
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    tools = set()
    for message in reversed(messages):
        if message.role != "tool":
            break
        tools.add(names.get(message.tool_call_id or "", ""))
    return sorted(tools)


def _instruction(question: str) -> str:
    """What is to be done, without what it is done to: the first line outside any code block."""
    prose = "\n".join(question.split("```")[::2]).strip()
    return prose.partition("\n")[0].partition(": ")[0][:MAX_INSTRUCTION]
