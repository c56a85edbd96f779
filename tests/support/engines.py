"""A real engine on the real model, with whatever drafters a test wants to try."""

import json
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import trio
from llguidance import LLMatcher

from gnusnode.base.constants import DRAFTERS
from gnusnode.inference.drafters.context_lookup import ContextLookup
from gnusnode.inference.drafters.drafter import Guess
from gnusnode.inference.engine.engine import Engine
from gnusnode.inference.engine.request import GenerationRequest, SamplingParams
from gnusnode.inference.engine.settings import EngineSettings
from gnusnode.inference.model.messages import Message
from gnusnode.inference.policy.calibration import Calibration
from gnusnode.inference.policy.costs import CostCurve
from gnusnode.inference.policy.decisions import Decisions
from gnusnode.inference.vtg.types import GraphScope

COSTS = CostCurve((1, 2, 4, 8, 16, 32), (10.0, 11.5, 15.0, 23.0, 39.0, 71.0), 1.0)
DECISIONS = Decisions(frozenset(DRAFTERS), {}, 32, 0.0, 2, 1.0, "role", 1.0, 32)


class FixedGovernor:
    hash = "fixed"
    allowed = frozenset(DRAFTERS)

    def __init__(self, **decisions):
        self.decisions = replace(DECISIONS, **decisions)
        self.traces = []
        self.record = self.traces.append

    def decide(self, situation):
        return self.decisions

    def wants_trace(self):
        return True


class Scripted:
    """A drafter that asks `script(answer so far)` for its guesses."""

    def __init__(self, script, name="vtg_lookup", chance=0.99):
        self.script, self.name, self.chance = script, name, chance

    def open(self, draft_request):
        start = len(draft_request.prompt)
        return lambda path: [Guess(t, self.chance, 0) for t in self.script(path.tokens[start:])]


def oracle(tokens):
    """A drafter that foresees these tokens."""
    return Scripted(lambda answer: tokens[len(answer) : len(answer) + 1])


@asynccontextmanager
async def running_engine(
    model, drafters=None, policy_service=None, learn=None, finished=None, **settings
):
    """`learn` gets each verified answer, and the list `finished` all that the engine reports."""

    def on_finished(answer):
        if finished is not None:
            finished.append(answer)
        if learn and answer.learn:
            engine.defer("the graph", partial(learn, answer.verified))

    engine = Engine(
        model,
        EngineSettings(**settings),
        drafters=[ContextLookup(model.tokenizer.piece)] if drafters is None else drafters,
        policy_service=policy_service or FixedGovernor(),
        calibration=Calibration(),
        costs=COSTS,
        on_finished=on_finished,
    )
    async with trio.open_nursery() as nursery:
        await nursery.start(engine.run)
        yield engine
        nursery.cancel_scope.cancel()


def request_for(model, text, *, tenant="default", schema=None, max_tokens=24, **fields):
    prompt = tuple(prompt_of(model.template, [Message("user", text)]))
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    grammar = schema and LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=spacing)
    topic = GraphScope(tenant, "0123456789abcdef", "primary_draft")
    return GenerationRequest(topic, text, prompt, grammar=grammar, max_tokens=max_tokens, **fields)


async def complete(engine, request, **changes):
    async with engine.generate(replace(request, **changes)) as generation:
        pieces = [piece async for piece in generation]
        generation.conclude({})
    assert "".join(piece.text for piece in pieces) == generation.completion.text
    return generation.completion


def ids(completion):
    return [token.id for token in completion.tokens]


def endless(model, text, **fields):
    sampling = SamplingParams(logit_bias=tuple((token, -100.0) for token in model.stop_tokens))
    return request_for(model, text, sampling=sampling, **fields)


async def together(engine, requests):
    """The completions, in the order in which they ended, by their request's index."""
    done = {}

    async def one(index):
        done[index] = await complete(engine, requests[index])

    async with trio.open_nursery() as nursery:
        for index in range(len(requests)):
            nursery.start_soon(one, index)
            await trio.lowlevel.checkpoint()
    return done


def prompt_of(template, messages, tools=()):
    return template.tokenize(template.write(messages, tools))
