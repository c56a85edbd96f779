"""A job's place in the graph: its family, its anchors, its conversation, and what stays home."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from gnusnode.base.constants import Role
from gnusnode.base.tenants import Tenant
from gnusnode.inference.chat.job import Job
from gnusnode.inference.model.messages import Message, Omitted
from gnusnode.inference.model.tokenizer import Tokenizer
from gnusnode.inference.schemas import keywords_in
from gnusnode.inference.vtg.request_text import RequestText
from gnusnode.inference.vtg.types import Anchor, EdgeKind

MAX_INSTRUCTION = 200
END_CHARACTERS = 2000  # a long question is known by this much of each end
RAW_WORDS = 48  # a raw prompt has no turns, so its start stands for the conversation


def family_of(job: Job, tenant: Tenant, role: Role, *, shared: bool = False) -> str:
    """The workload family: the system prompt, schema and tool names, or else the role.

    A hash lets a peer test guesses at a system prompt, so the name that is `shared` leaves it out.
    """
    system = [] if shared else [each.content for each in job.messages if each.role == "system"]
    marks = [system, job.schema, sorted(tool.name for tool in job.tools)]
    return tenant.digest(b"family", json.dumps(marks if any(marks) else role).encode())


def conversation_of(job: Job, tenant: Tenant) -> str:
    """The same for retries and later turns, which all begin with the same question."""
    if job.prompt is not None:
        words = re.findall(r"\w+", str(job.prompt[:END_CHARACTERS]))[:RAW_WORDS]
    else:
        question = next((each.content for each in job.messages if each.role == "user"), "")
        words = re.findall(r"\w+", f"{question[:END_CHARACTERS]} {question[-END_CHARACTERS:]}")
    return tenant.digest(b"conversation", " ".join(words).casefold().encode(errors="replace"))


def text_of(
    job: Job, tokenizer: Tokenizer, omitted: Omitted | None, call_marks: Iterable[str]
) -> RequestText:
    """All that the client wrote, but for the schema and the tools; and a specialist's
    instructions, which it may quote by heart.
    """
    texts = [omitted.instructions or "", omitted.note] if omitted else []
    texts += map(str, job.template_args.values())
    for message in job.messages:
        texts += [message.content, message.reasoning, message.tool_call_id or ""]
        for call in message.tool_calls:
            texts += [call.id, call.arguments]
    if isinstance(job.prompt, tuple):  # a token that the model lacks is refused later
        texts.append(tokenizer.decode(each for each in job.prompt if 0 <= each < tokenizer.size))
    elif job.prompt:
        texts.append(job.prompt)
    spelled = [*call_marks, *(tool.name for tool in job.tools)]
    spelled += _spelled_out([job.schema, *(tool.parameters for tool in job.tools)])
    return RequestText(texts, spelled, tokenizer.piece)


def _spelled_out(schema: Any) -> Iterator[str]:
    """The keys and the fixed values of a schema."""
    for keyword, value in keywords_in(schema):
        if keyword == "properties" and isinstance(value, dict):
            yield from value
        elif keyword in ("enum", "const"):
            values = value if isinstance(value, list) else [value]
            yield from (each for each in values if isinstance(each, str))


def anchors_for(job: Job, role: Role) -> tuple[Anchor, ...]:
    """What best says how an answer will go, beyond its last few tokens. Each is a kind of §24.7."""
    if tools := _tools_that_answered(job.messages):
        return (Anchor(EdgeKind.WORKFLOW_TRANSITION, json.dumps(tools)),)
    if job.may_call:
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
