"""A job's prompt: its messages, with whatever the node adds or leaves out, through the template."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gnusnode.base.constants import Json
from gnusnode.inference.chat.job import Job
from gnusnode.inference.chat.prompt.grammar import OutputConstraints
from gnusnode.inference.chat.prompt.length import check_characters
from gnusnode.inference.chat.prompt.thinking import ThoughtMarks, thought_marks
from gnusnode.inference.chat.prompt.tool_fallback import PLAIN, with_tools
from gnusnode.inference.chat.prompt.tool_format import ToolCallFormat
from gnusnode.inference.model.loading import Model
from gnusnode.inference.model.messages import Message, Omitted, Schema, Tool
from gnusnode.inference.model.template import describe_tool
from gnusnode.inference.schemas import keywords_in

# With no system message at all, many templates would write a long one of their own.
SHORT_INSTRUCTIONS = "Task"
ANSWER_ROOM = 512  # tokens of the context that a note about the schema must leave
MAX_SHOWN = 6_000  # characters of a schema, which a small device takes many seconds to read


def render(
    job: Job, model: Model, constraints: OutputConstraints, omit: Omitted | None
) -> tuple[list[int], ThoughtMarks | None]:
    """The prompt, and the marks of the thought that may follow it."""
    if job.prompt is not None:
        return _raw_prompt(job.prompt, model), None
    explains = omit is None and not constraints.tools  # it would talk a model out of its calls
    if explains and job.schema and (note := _schema_note(job.schema, job.messages)):
        noted = replace(job, messages=tuple(_with_instruction(list(job.messages), note)))
        prompt, thought = _chat_prompt(noted, model, constraints, omit)
        if len(prompt) + min(job.max_tokens or ANSWER_ROOM, ANSWER_ROOM) <= model.runtime.context:
            return prompt, thought
    return _chat_prompt(job, model, constraints, omit)


def _chat_prompt(
    job: Job, model: Model, constraints: OutputConstraints, omit: Omitted | None
) -> tuple[list[int], ThoughtMarks | None]:
    template, call_format = model.template, constraints.call_format
    begun = continued_text(job)
    messages, tools = _turns(job, constraints, omit)
    arguments = _template_arguments(job, may_think=omit is None and not begun)
    write_calls = None if call_format.template_writes_calls else call_format.write
    text = template.write(messages, tools, arguments, write_calls)
    marks = thought_marks(template.source)
    has_switch = "enable_thinking" in template.source
    must_not_think = arguments.get("enable_thinking") is False
    if marks and must_not_think and not (has_switch and _shut(marks, text)):
        text = marks.skipped(text)
    text += template.quote(begun)
    check_characters(len(text), model.runtime.context)
    thought = marks.after(text) if marks and omit is None and not begun else None
    return template.tokenize(text), thought


def shown_tools(job: Job) -> tuple[Tool, ...]:
    if job.tool_choice == "named":
        return tuple(tool for tool in job.tools if tool.name == job.named_tool)
    return () if job.tool_choice == "none" else job.tools


def continued_text(job: Job) -> str:
    """A last message from the assistant, which the answer goes on with. A grammar starts afresh."""
    if not job.messages or job.schema is not None or job.tool_choice in ("required", "named"):
        return ""
    last = job.messages[-1]
    return last.content if last.role == "assistant" and not last.tool_calls else ""


def _shut(marks: ThoughtMarks, prompt: str) -> bool:
    """Whether the prompt leaves no thought open."""
    left = marks.after(prompt)
    return left is None or bool(left.opening)


def _turns(
    job: Job, constraints: OutputConstraints, omit: Omitted | None
) -> tuple[Sequence[Message], Sequence[Tool]]:
    """The messages and the tools that the template gets."""
    messages, tools, offered = list(job.messages), shown_tools(job), constraints.tools
    if continued_text(job) or messages[-1:] == [Message("assistant", "")]:
        messages = messages[:-1] or [Message("user", "")]
    if omit is not None:
        known = Message("system", omit.instructions or "")
        short = Message("system", SHORT_INSTRUCTIONS)
        messages = [short if message == known else message for message in messages]
        if omit.note:
            messages = _with_instruction(messages, omit.note)
        if job.tools == omit.tools:
            tools = offered = ()
    call_format, must = constraints.call_format, constraints.must_call
    if call_format.name == PLAIN.name:
        return with_tools(messages, tools, offered, must=must, hints=omit is None), ()
    if tools and not call_format.template_shows_tools:
        return _with_instruction(messages, _tool_list(tools, call_format)), ()
    return messages, tools


def _tool_list(tools: Sequence[Tool], call_format: ToolCallFormat) -> str:
    lines = [json.dumps(describe_tool(tool), ensure_ascii=False) for tool in tools]
    example = call_format.write([("function_name", {"argument_name": "value"})])
    listed = "\n".join(["Functions that you may call:", "<tools>", *lines, "</tools>"])
    return f"{listed}\n\nWrite each call like this:\n{example}"


def _with_instruction(messages: list[Message], text: str) -> list[Message]:
    """At the end of the system message, which keeps what clients share at the prompt's start."""
    if not messages or messages[0].role != "system":
        return [Message("system", text), *messages]
    return [replace(messages[0], content=f"{messages[0].content}\n\n{text}"), *messages[1:]]


def _template_arguments(job: Job, *, may_think: bool) -> Json:
    """`reasoning_effort` in the words that templates know. What the client names itself wins."""
    arguments: Json = {}
    if job.reasoning_effort is not None:
        arguments["enable_thinking"] = job.reasoning_effort != "none"
    if job.reasoning_effort not in (None, "none"):
        arguments["reasoning_effort"] = job.reasoning_effort
    arguments |= job.template_args
    return arguments if may_think else arguments | {"enable_thinking": False}


def _raw_prompt(prompt: str | tuple[int, ...], model: Model) -> list[int]:
    if isinstance(prompt, tuple):
        return list(prompt)
    # Whoever sends a raw prompt writes the template too, control tokens and all.
    return model.tokenizer.with_bos(model.tokenizer.encode(prompt, special=True))


def _schema_note(schema: Schema, messages: Sequence[Message]) -> str | None:
    """None if the messages have all of the schema's names, choices and descriptions.

    A grammar only forbids. A model that has not seen the choices takes whichever starts like the
    word that it had in mind.
    """
    text = json.dumps(schema, ensure_ascii=False)
    if len(text) > MAX_SHOWN:
        return None
    said = _plain(" ".join(m.content for m in messages if m.role in ("system", "user")))
    if all(_plain(phrase) in said for phrase in _phrases(schema)):
        return None
    return f"Answer in JSON that fits this schema:\n{text}"


def _phrases(schema: Schema) -> Iterator[str]:
    for keyword, value in keywords_in(schema):
        if keyword in ("properties", "enum") and isinstance(value, dict | list):
            yield from (each for each in value if isinstance(each, str))
        elif keyword == "description" and isinstance(value, str):
            yield value


def _plain(text: str) -> str:
    """So that "price range" describes `price_range` and `priceRange`."""
    return re.sub(r"[\W_]+", "", text).casefold()
