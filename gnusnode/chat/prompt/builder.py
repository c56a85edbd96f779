"""From a job to a request: the prompt's tokens, the grammar, and the job's place in the graph."""

import json
from dataclasses import dataclass, replace

from gnusnode.chat.job import Job
from gnusnode.chat.prompt.grammar import OutputConstraints
from gnusnode.chat.prompt.tool_fallback import PLAIN, next_tools, with_tools
from gnusnode.chat.prompt.tool_format import native_format
from gnusnode.chat.prompt.tool_parser import ToolCallParser
from gnusnode.constants import Role, VerifierName
from gnusnode.engine.request import GenerationRequest
from gnusnode.errors import BadRequest
from gnusnode.model.loading import Model
from gnusnode.model.messages import Message, Omitted, Tool
from gnusnode.tenants import Tenant
from gnusnode.vtg.types import Anchor, GraphScope

# A raw prompt has no turns, so its start has to stand for the conversation.
_OPENING_LENGTH = 256
MAX_TOKEN_CHARACTERS = 32  # on average over a prompt; real text has about 4
# With no system message at all, many templates would write a long one of their own.
SHORT_INSTRUCTIONS = "Task"


@dataclass(frozen=True)
class PreparedRequest:
    """A job as the engine takes it, with what is needed to parse its answer."""

    job_id: str
    request: GenerationRequest
    constraints: OutputConstraints

    def reader(self) -> ToolCallParser:
        return ToolCallParser(self.job_id, self.constraints)


def prepare(
    job: Job,
    model: Model,
    tenant: Tenant,
    *,
    role: Role,
    verifier: VerifierName | None = None,
    anchors: tuple[Anchor, ...] = (),
    omit: Omitted | None = None,
) -> PreparedRequest:
    """Raises `BadRequest`. Safe to call from any thread."""
    _check_length(job, model.runtime.context)
    constraints = _constraints(job, model)
    grammar = constraints.grammar(model.settings.json_whitespace)
    request = GenerationRequest(
        topic=GraphScope(tenant.name, family_of(job, tenant, role), role, anchors),
        conversation=conversation_of(job, tenant),
        prompt=tuple(_prompt(job, model, constraints, omit)),
        sampling=job.sampling,
        grammar=grammar,
        max_tokens=job.max_tokens,
        stop=_stops(job, constraints),
        top_logprobs=job.top_logprobs,
        prediction=tuple(model.tokenizer.encode(job.prediction)) if job.prediction else (),
        verifier=verifier,
        speculation=job.options.speculation,
        drafters=job.options.drafters,
        learn=job.options.learn,
        stream=job.stream,
        resume=job.resume,
    )
    return PreparedRequest(job.id, request, constraints)


def tool_format_name(model: Model) -> str:
    """How the model is asked to write calls, for the status."""
    return (
        "json" if native_format(model.template, model.tokenizer, model.stop_tokens) else "fallback"
    )


def family_of(job: Job, tenant: Tenant, role: Role) -> str:
    """The workload family: the system prompt, schema and tool names, or else the role."""
    system = [message.content for message in job.messages if message.role == "system"]
    marks = [system, job.schema, sorted(tool.name for tool in job.tools)]
    return tenant.digest(b"family", json.dumps(marks if any(marks) else role).encode())


def conversation_of(job: Job, tenant: Tenant) -> str:
    """The same for retries, repairs and later turns: all begin with the same question."""
    opening: object
    if job.prompt is not None:
        opening = job.prompt[:_OPENING_LENGTH]
    else:
        # Not the system prompt: clients put the time in it, and repairs may add to it.
        opening = next((m.content for m in job.messages if m.role == "user"), "")
    return tenant.digest(b"conversation", json.dumps(opening).encode())


def _check_length(job: Job, context: int) -> None:
    """Refuse a hopeless prompt before seconds go into tokenizing it."""
    characters = len(job.prompt or "") + sum(len(message.content) for message in job.messages)
    if characters > MAX_TOKEN_CHARACTERS * context:
        raise BadRequest(
            f"The prompt has {characters} characters, and the context holds {context} tokens. "
            "Shorten the prompt, or raise model.context.",
            param="messages",
            code="context_length_exceeded",
        )


def _constraints(job: Job, model: Model) -> OutputConstraints:
    native = native_format(model.template, model.tokenizer, model.stop_tokens)
    must = job.tool_choice in ("required", "named")
    tools = _shown_tools(job)
    if must and not tools:
        raise BadRequest("tool_choice asks for a tool that is not in tools.", param="tool_choice")
    if tools and native is None:
        tools = tuple(next_tools(job.messages, tools, must=must))
    several = job.parallel_tool_calls and job.tool_choice != "named"
    return OutputConstraints(native or PLAIN, tools, must, several, job.schema)


def _shown_tools(job: Job) -> tuple[Tool, ...]:
    if job.tool_choice == "named":
        return tuple(tool for tool in job.tools if tool.name == job.named_tool)
    return () if job.tool_choice == "none" else job.tools


def _stops(job: Job, constraints: OutputConstraints) -> tuple[str, ...]:
    if constraints.must_call:
        return ()  # there is no content to stop, and they could only break the arguments
    for stop in job.stop:
        if stop in constraints.lead:
            raise BadRequest(
                f"The stop string {stop!r} cannot be used with tool_choice `auto` on this model.",
                param="stop",
            )
    return job.stop


def _prompt(
    job: Job, model: Model, constraints: OutputConstraints, omit: Omitted | None
) -> list[int]:
    if job.prompt is not None:
        return _raw_prompt(job.prompt, model)
    if omit is not None:
        known = Message("system", omit.instructions or "")
        short = Message("system", SHORT_INSTRUCTIONS)
        job = replace(job, messages=tuple(short if m == known else m for m in job.messages))
        if job.tools == omit.tools:
            job, constraints = replace(job, tools=()), replace(constraints, tools=())
    if constraints.call_format is not PLAIN:
        return model.template.render(job.messages, _shown_tools(job))
    turns = with_tools(
        job.messages, _shown_tools(job), constraints.tools, must=constraints.must_call
    )
    return model.template.render(turns)


def _raw_prompt(prompt: str | tuple[int, ...], model: Model) -> list[int]:
    if isinstance(prompt, tuple):
        tokens = list(prompt)
    else:
        # Whoever sends a raw prompt writes the template too, control tokens and all.
        tokens = model.tokenizer.encode(prompt, special=True)
        if model.tokenizer.bos is not None and tokens[:1] != [model.tokenizer.bos]:
            tokens.insert(0, model.tokenizer.bos)
    return tokens
