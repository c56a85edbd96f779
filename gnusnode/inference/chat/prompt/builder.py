"""From a job to a request: the prompt's tokens, the grammar, and the job's place in the graph."""

from dataclasses import dataclass, replace

from gnusnode.base.constants import Role, VerifierName
from gnusnode.base.errors import BadRequest
from gnusnode.base.tenants import Tenant
from gnusnode.inference.chat.job import Job
from gnusnode.inference.chat.prompt.answer_reader import AnswerReader
from gnusnode.inference.chat.prompt.grammar import OutputConstraints
from gnusnode.inference.chat.prompt.length import check_length
from gnusnode.inference.chat.prompt.rendering import continued_text, render, shown_tools
from gnusnode.inference.chat.prompt.scope import family_of, text_of
from gnusnode.inference.chat.prompt.syntax.json_object import JsonSyntax
from gnusnode.inference.chat.prompt.thinking import thought_marks
from gnusnode.inference.chat.prompt.tool_fallback import ECHOES, PLAIN, last_question, next_tools
from gnusnode.inference.chat.prompt.tool_format import BareJsonFormat, ToolCallFormat, native_format
from gnusnode.inference.engine.request import GenerationRequest
from gnusnode.inference.model.loading import Model
from gnusnode.inference.model.messages import Omitted, ToolCall
from gnusnode.inference.vtg.types import Anchor, GraphScope

PREDICTED_TOKEN_CHARACTERS = 6  # text seldom has more to a token


@dataclass(frozen=True)
class PreparedRequest:
    """A job as the engine takes it, with what is needed to parse its answer."""

    job_id: str
    request: GenerationRequest
    constraints: OutputConstraints
    stops: tuple[str, ...]
    answered: tuple[ToolCall, ...]  # calls that this answer must not repeat

    def reader(self) -> AnswerReader:
        return AnswerReader(self.job_id, self.constraints, self.stops)


def prepare(
    job: Job,
    model: Model,
    tenant: Tenant,
    *,
    role: Role,
    conversation: str = "",
    verifier: VerifierName | None = None,
    anchors: tuple[Anchor, ...] = (),
    omit: Omitted | None = None,
    withheld: frozenset[str] = frozenset(),
) -> PreparedRequest:
    """Raises `BadRequest`. Safe to call from any thread. `withheld` tools cannot be called."""
    check_length(job, model.runtime.context)
    constraints = _constraints(job, model, omit, withheld)
    prompt, thought = render(job, model, constraints, omit)
    constraints = _with_controls(replace(constraints, thought=thought), model)
    topic = GraphScope(
        tenant.name,
        family_of(job, tenant, role),
        role,
        anchors,
        shared_family=family_of(job, tenant, role, shared=True),
        text=text_of(job, model.tokenizer, omit, constraints.call_format.texts),
    )
    request = GenerationRequest(
        topic=topic,
        conversation=conversation,
        prompt=tuple(prompt),
        sampling=job.sampling,
        grammar=constraints.grammar(),
        max_tokens=job.max_tokens,
        top_logprobs=job.top_logprobs,
        prediction=_prediction(job, model),
        verifier=verifier,
        speculation=job.options.speculation,
        drafters=job.options.drafters,
        learn=job.options.learn,
        stream=job.stream,
        resume=job.resume,
    )
    may_repeat = constraints.tools and job.tool_choice != "named" and not withheld
    answered = last_question(job.messages)[1] if may_repeat else ()
    return _with_stops(PreparedRequest(job.id, request, constraints, job.stop, answered))


def tool_format_name(model: Model) -> str:
    """How the model is asked to write calls, for the status."""
    return (native_format(model.template, model.tokenizer, model.stop_tokens) or PLAIN).name


def _prediction(job: Job, model: Model) -> tuple[int, ...]:
    """Cut before it is tokenized, since no answer outgrows the context."""
    context = model.runtime.context
    text = job.prediction[: PREDICTED_TOKEN_CHARACTERS * context]
    return tuple(model.tokenizer.encode(text)[:context])


def _constraints(
    job: Job, model: Model, omit: Omitted | None, withheld: frozenset[str]
) -> OutputConstraints:
    must, shown = job.tool_choice in ("required", "named"), shown_tools(job)
    if must and not shown:
        raise BadRequest("tool_choice asks for a tool that is not in tools.", param="tool_choice")
    call_format = _call_format(job, model, taught=omit is not None)
    fallback = call_format.name == PLAIN.name
    tools = tuple(tool for tool in shown if tool.name not in withheld)
    # A thought comes before the choice of a call, and a specialist is taught its reply in one go.
    in_one_go = must or omit is not None or thought_marks(model.template.source)
    two_prompts = fallback and not in_one_go
    if fallback and (continued_text(job) or (two_prompts and _resumes_reply(job, model))):
        tools = ()
    elif fallback and tools:
        tools = tuple(next_tools(job.messages, tools, must=must))
    after_results = bool(job.messages) and job.messages[-1].role == "tool"
    several = not fallback if job.parallel_tool_calls is None else job.parallel_tool_calls
    return OutputConstraints(
        call_format,
        tools,
        must_call=must,
        several_calls=several and job.tool_choice != "named",
        schema=job.schema,
        whitespace=model.settings.json_whitespace,
        withheld=() if fallback else tuple(sorted(withheld)),
        unsaid=ECHOES if fallback and omit is None and not tools and after_results else (),
        ends_at_lead=two_prompts and bool(tools) and not job.resume,
    )


def _call_format(job: Job, model: Model, *, taught: bool) -> ToolCallFormat:
    found = native_format(model.template, model.tokenizer, model.stop_tokens) or PLAIN
    if isinstance(found, BareJsonFormat):
        if not (job.schema is not None and job.tool_choice == "auto" and job.tools):
            return found
        found = PLAIN  # nothing would tell a call from the JSON of an answer
    if not isinstance(found.syntax, JsonSyntax):
        return found
    # A specialist is taught the schema's order, in which more tokens are forced.
    any_order = found.syntax.any_order and not taught
    return replace(found, syntax=JsonSyntax(model.settings.json_whitespace, any_order))


def _resumes_reply(job: Job, model: Model) -> bool:
    """Whether the tokens to resume from are words, written once the model had chosen no tool."""
    opening = PLAIN.opening.rstrip()
    return bool(job.resume) and not model.tokenizer.decode(job.resume).startswith(opening)


def _with_controls(constraints: OutputConstraints, model: Model) -> OutputConstraints:
    texts = list(constraints.call_format.texts if constraints.tools else ())
    if constraints.thought:
        texts += [constraints.thought.opening, constraints.thought.closing]
    return replace(constraints, controls=model.template.controls_in(texts))


def _with_stops(prepared: PreparedRequest) -> PreparedRequest:
    """Stop strings are for the content, so in a thought, a lead or a call they are passed over."""
    constraints, request = prepared.constraints, prepared.request
    if prepared.stops and (constraints.tools or constraints.thought):
        request = replace(request, stop_check=lambda: prepared.reader().stops_at)
    else:
        request = replace(request, stop=prepared.stops)
    return replace(prepared, request=request)
