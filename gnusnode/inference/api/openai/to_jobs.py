"""From a request's body to the jobs that answer it, one for each choice."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gnusnode.base.errors import BadRequest
from gnusnode.inference.api.openai import schemas
from gnusnode.inference.api.settings import ApiSettings
from gnusnode.inference.chat.job import Job, JobOptions
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.messages import Message, Schema, Tool, ToolCall
from gnusnode.inference.model.sampling import RecommendedSampling
from gnusnode.inference.model.settings import ModelSettings

TEXT_MAX_TOKENS = 16  # OpenAI's default for /v1/completions
_RANDOM_SEED = -1  # as in llama-server


@dataclass(frozen=True)
class ParsedRequest:
    """A request's jobs, and how it wants their answers."""

    jobs: tuple[Job, ...]
    stream: bool
    include_usage: bool
    explain: bool
    echo: bool
    deadline_s: float


@dataclass(frozen=True)
class RequestDefaults:
    """What the node adds to a request."""

    tenant: str
    api: ApiSettings
    model: ModelSettings
    recommended: RecommendedSampling = field(default_factory=RecommendedSampling)  # by the model
    assign: Callable[[Job], Job] = lambda job: job  # writes in a job's specialist


def parse_chat(body: schemas.ChatRequest, defaults: RequestDefaults) -> ParsedRequest:
    if body.top_logprobs and not body.logprobs:
        raise BadRequest("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    parallel = body.parallel_tool_calls
    job = replace(
        _job(body, defaults),
        messages=tuple(_message(message, index) for index, message in enumerate(body.messages)),
        max_tokens=_limit(body, body.max_completion_tokens, defaults.api.max_tokens),
        top_logprobs=body.top_logprobs if body.logprobs else None,
        parallel_tool_calls=defaults.api.parallel_tool_calls if parallel is None else parallel,
        reasoning_effort=body.reasoning_effort,
        template_args=body.chat_template_kwargs,
    )
    return _parsed_request(body, [defaults.assign(_with_tools(job, body))], defaults, echo=False)


def parse_completion(body: schemas.CompletionRequest, defaults: RequestDefaults) -> ParsedRequest:
    if not 1 <= len(body.prompt) * body.n <= schemas.MAX_CHOICES:
        raise BadRequest(
            f"The number of prompts times `n` must be from 1 to {schemas.MAX_CHOICES}.",
            param="prompt",
        )
    if body.echo and (body.logprobs is not None or not isinstance(body.prompt[0], str)):
        raise BadRequest("`echo` works only on text, and without `logprobs`.", param="echo")
    job = replace(
        _job(body, defaults),
        max_tokens=_limit(body, None, TEXT_MAX_TOKENS),
        top_logprobs=body.logprobs,
    )
    jobs = [replace(job, prompt=p if isinstance(p, str) else tuple(p)) for p in body.prompt]
    jobs = [_as_question(defaults.assign(each), body, defaults) for each in jobs]
    return _parsed_request(body, jobs, defaults, echo=body.echo)


def _as_question(job: Job, body: schemas.CompletionRequest, defaults: RequestDefaults) -> Job:
    """A specialist that carries its job takes a prompt for the user's text."""
    if job.prompt is not None:
        return job
    if job.tools or body.echo:
        what = "a tool call" if job.tools else "an echo"
        raise BadRequest(f"This specialist can't give {what} here. Send it a chat request.")
    return replace(job, max_tokens=_limit(body, None, defaults.api.max_tokens))


def deadline_of(gnus: schemas.GnusOptions, settings: ApiSettings) -> float:
    return min(settings.deadline_s, gnus.deadline_s or settings.deadline_s)


def _parsed_request(
    body: schemas.BaseRequest, jobs: Sequence[Job], defaults: RequestDefaults, *, echo: bool
) -> ParsedRequest:
    sampling = _sampling(body, jobs[0], defaults)
    choices = tuple(
        replace(job, id=secrets.token_hex(12), sampling=replace(sampling, choice=choice))
        for job in jobs
        for choice in range(body.n)
    )
    deadline_s = deadline_of(body.gnus, defaults.api)
    include_usage = body.stream_options.include_usage
    return ParsedRequest(choices, body.stream, include_usage, body.gnus.explain, echo, deadline_s)


def _job(body: schemas.BaseRequest, defaults: RequestDefaults) -> Job:
    """Its id and sampling come last, with the choices."""
    gnus = body.gnus
    return Job(
        id="",
        sampling=SamplingParams(),
        model=body.model,
        schema=_schema(body.response_format),
        stop=tuple(filter(None, body.stop)),
        prediction=_text(body.prediction.content) if body.prediction else "",
        stream=body.stream,
        tenant=defaults.tenant,
        options=JobOptions(
            speculation=gnus.speculation,
            drafters=None if gnus.drafters is None else frozenset(gnus.drafters),
            learn=gnus.learn,
            role=gnus.role,
            verify=None if gnus.verify is None else tuple(dict.fromkeys(gnus.verify)),
            on_failure=gnus.on_failure,
            route=gnus.route,
            specialist=gnus.specialist,
            min_confidence=gnus.min_confidence,
        ),
    )


def _limit(body: schemas.BaseRequest, preferred: int | None, default: int) -> int | None:
    limit = preferred or body.max_tokens or body.n_predict or default
    return limit if limit > 0 else None


def _sampling(body: schemas.BaseRequest, job: Job, defaults: RequestDefaults) -> SamplingParams:
    usual = defaults.recommended.overridden(defaults.model)
    if not _wants_variety(body, defaults.model) and _has_one_right_answer(job):
        usual = replace(usual, temperature=0.0)
    window = -1 if body.repetition_penalty not in (None, 1) else SamplingParams.repeat_last_n
    unseeded = body.seed is None or body.seed == _RANDOM_SEED
    return SamplingParams(
        temperature=usual.temperature if body.temperature is None else body.temperature,
        top_p=usual.top_p if body.top_p is None else body.top_p,
        top_k=usual.top_k if body.top_k is None else max(body.top_k, 0),
        min_p=usual.min_p if body.min_p is None else body.min_p,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        repeat_penalty=body.repeat_penalty or body.repetition_penalty or 1.0,
        repeat_last_n=window if body.repeat_last_n is None else body.repeat_last_n,
        logit_bias=tuple(sorted({int(k): bias for k, bias in body.logit_bias.items()}.items())),
        seed=secrets.randbits(63) if unseeded else (body.seed or 0) % 2**63,
    )


def _has_one_right_answer(job: Job) -> bool:
    """Sampling such an answer only makes it wrong now and then."""
    return job.schema is not None or job.may_call or isinstance(job.options.specialist, str)


def _wants_variety(body: schemas.BaseRequest, settings: ModelSettings) -> bool:
    return body.seed is not None or body.n > 1 or settings.temperature is not None


def _schema(form: schemas.ResponseFormat | None) -> Schema | None:
    if form is None or form.type == "text":
        return None
    given = form.json_schema.given if form.json_schema else form.given
    if given is not None:
        return given
    if form.type == "json_schema":
        param = "response_format.json_schema.schema"
        raise BadRequest(f"`{param}` is required.", param=param)
    return {"type": "object"}


def _message(message: schemas.MessageParam, index: int) -> Message:
    if message.content is None and message.role != "assistant":
        param = f"messages[{index}].content"
        raise BadRequest(f"`{param}` is required.", param=param)
    return Message(
        "system" if message.role == "developer" else message.role,
        _text(message.content or []),
        tuple(ToolCall(c.id, c.function.name, c.function.arguments) for c in message.tool_calls),
        message.tool_call_id,
        message.reasoning_content,
    )


def _text(parts: Sequence[schemas.ContentPart]) -> str:
    return "\n".join(part.text for part in parts)


def _with_tools(job: Job, body: schemas.ChatRequest) -> Job:
    functions = [tool.function for tool in body.tools]
    tools = {f.name: Tool(f.name, f.description, f.parameters) for f in functions}
    if len(tools) < len(functions):
        raise BadRequest("Two tools have the same name.", param="tools")
    choice = body.tool_choice
    if choice.type == "function" and choice.function:
        named = _find(choice.function.name, tools).name
        return replace(job, tools=tuple(tools.values()), tool_choice="named", named_tool=named)
    mode = choice.type
    if mode == "allowed_tools" and choice.allowed_tools:
        mode = choice.allowed_tools.mode
        tools = {t.function.name: _find(t.function.name, tools) for t in choice.allowed_tools.tools}
    if mode == "function" or mode == "allowed_tools":
        raise BadRequest(f"`tool_choice.{mode}` is required.", param="tool_choice")
    if mode == "required" and not tools:
        raise BadRequest(
            "`tool_choice` requires a call, and there is no tool.", param="tool_choice"
        )
    return replace(job, tools=tuple(tools.values()), tool_choice=mode)


def _find(name: str, tools: dict[str, Tool]) -> Tool:
    if name not in tools:
        raise BadRequest(
            f"`tool_choice` names {name}, which is not in `tools`.", param="tool_choice"
        )
    return tools[name]
