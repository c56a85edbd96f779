"""What the real engine's traces hold, and that replay foretells the engine from them."""

import time
from dataclasses import replace

import pytest

from gnusnode.inference.drafters.drafter import Guess
from gnusnode.inference.engine import trace_recorder
from gnusnode.inference.engine.speculation import ensemble
from gnusnode.inference.policy.replay.single import DENOISER, LOOKUPS, TREE, replay
from tests.support import engines
from tests.support.engines import (
    FixedGovernor,
    Scripted,
    complete,
    ids,
    request_for,
    running_engine,
)

COSTS = replace(engines.COSTS, forced_ms=0.25, position_ms=0.001)
HEAD = "frozen_micro_mtp"
_PLAIN = []


class Oracle:
    """Knows the answer, except for some tokens. A head needs the model's state for that."""

    def __init__(self, name, blind=(5,)):
        self.name, self.blind = name, blind

    def open(self, draft_request):
        def guess(path):
            at = len(path.tokens) - len(draft_request.prompt)
            if at in self.blind or (self.name not in LOOKUPS and path.hidden is None):
                return []
            return [Guess(token, 0.998, 0) for token in _PLAIN[at : at + 1]]

        return guess


@pytest.fixture
async def serve(model, monkeypatch):
    """Gives an answer's completion, and the traces that were kept of it."""
    monkeypatch.setattr(engines, "COSTS", COSTS)
    counting = request_for(model, "Count from one to twenty.", max_tokens=10)

    async def serve(guessers, policy_service=None, request=counting, **changes):
        policy_service = policy_service or FixedGovernor()
        async with running_engine(model, guessers, policy_service) as engine:
            completion = await complete(engine, request, **changes)
            await engine.forget("default")
        return completion, policy_service.traces

    if not _PLAIN:
        _PLAIN.extend(ids((await serve([]))[0]))
    return serve


def assert_foretold(live, trace, decisions):
    replayed = replay(replace(trace, guess_ms=dict.fromkeys(trace.guess_ms, 0)), decisions, COSTS)
    assert (replayed.passes, replayed.by_position) == (live.passes, live.by_position)
    assert replayed.tokens == live.tokens
    assert replayed.plain_ms == pytest.approx(live.plain_ms)
    assert replayed.priced_ms == pytest.approx(live.priced_ms)


@pytest.mark.parametrize("decisions", [{}, {"depth": 2}, {"width": 3}])
async def test_replay_foretells_the_live_passes(serve, decisions):
    policy_service = FixedGovernor(**decisions)
    completion, [trace] = await serve([Oracle("vtg_lookup")], policy_service)
    assert_foretold(completion.account, trace, policy_service.decisions)


async def test_replay_stops_asking_a_network_where_the_engine_does(serve):
    policy_service = FixedGovernor(trust={HEAD: -5.5})  # a sure guess now has two chances in three
    completion, [trace] = await serve([Oracle(HEAD)], policy_service)
    assert len(completion.account.by_position) < len(trace.positions[1].draft)
    assert_foretold(completion.account, trace, policy_service.decisions)


async def test_replay_prices_forced_tokens_as_the_engine_does(serve, model):
    fields = {"the_answer": {"type": "boolean"}, "unit": {"const": "degrees of frost"}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    request = request_for(model, "Is ice cold?", schema=schema | {"type": "object"})
    completion, [trace] = await serve([], request=request)
    assert trace.tail and trace.positions[0].rows > 1
    assert_foretold(completion.account, trace, engines.DECISIONS)


@pytest.mark.parametrize(("on", "off"), [("vtg_lookup", HEAD), (HEAD, DENOISER)])
async def test_a_network_that_is_off_is_traced_apart_so_that_it_may_come_back(serve, on, off):
    policy_service = FixedGovernor(drafters=frozenset([on]))
    completion, [trace] = await serve([Oracle(on, blind=(2, 3, 5, 7)), Oracle(off)], policy_service)
    assert_foretold(completion.account, trace, policy_service.decisions)
    assert replay(trace, engines.DECISIONS, COSTS).passes < completion.account.passes


async def test_the_traced_tree_is_calibrated_by_the_chain_that_drafts_live(model):
    request = request_for(model, "Count from one to twenty.", max_tokens=4)
    policy_service = FixedGovernor(drafters=frozenset([HEAD]))
    wrong = [Scripted(lambda answer: [7], name, chance=0.5) for name in (HEAD, TREE)]
    async with running_engine(model, wrong, policy_service) as engine:
        await complete(engine, request)
        await engine.forget("default")
    [guess, *_] = policy_service.traces[0].positions[0].draft
    assert guess.drafter == TREE and guess.odds < -0.5


async def test_a_trace_says_whether_a_request_was_waiting_for_it(model):
    request, policy_service = request_for(model, "Hello.", max_tokens=2), FixedGovernor()
    async with running_engine(model, [], policy_service) as engine:
        async with engine.generate(request):
            await complete(engine, request)
            await engine.forget("default")
        async with engine.generate(request) as stream:
            async for _ in stream:
                pass
        stream.conclude({})
        await engine.forget("default")
    assert [trace.held_up for trace in policy_service.traces] == [True, False]


async def test_the_general_head_is_traced_only_if_it_is_another(serve):
    class Heads:
        name = HEAD

        def open(self, draft_request):
            return Oracle(HEAD, blind=(1,) * (draft_request.decisions.head == "general")).open(
                draft_request
            )

    assert (await serve([Heads()], max_tokens=4))[1][0].general
    assert not (await serve([Oracle(HEAD)], max_tokens=4))[1][0].general


@pytest.mark.parametrize("changes", [{"learn": False}, {"drafters": LOOKUPS}])
async def test_no_trace_is_kept_of_a_request_that_forbids_it_or_picks_its_drafters(serve, changes):
    assert not (await serve([], max_tokens=3, **changes))[1]


async def test_only_the_start_of_a_long_answer_is_traced(serve, monkeypatch):
    monkeypatch.setattr(trace_recorder, "MAX_POSITIONS", 3)
    _, [trace] = await serve([], max_tokens=5)
    assert trace.tokens == len(trace.states) == 3


def test_a_guess_is_charged_what_it_took_live_once_that_is_known(monkeypatch):
    now = 0.0

    def ask(watch, name, ms, times):
        def guesser(path):
            nonlocal now
            now += ms / 1000
            return [Guess(0, 0.5, 0)]

        for _ in range(times):
            watch.timed(name, guesser)(None)

    monkeypatch.setattr(time, "thread_time", lambda: now)
    live, traced = ensemble.DrafterTimer(), ensemble.DrafterTimer()
    ask(traced, "tiny_causal_tree", 0.2, 5)
    ask(live, HEAD, 0.8, 1)
    assert traced.guess_ms(live) == {"tiny_causal_tree": pytest.approx(0.2)}
    ask(live, HEAD, 0.8, ensemble.MIN_LIVE)
    assert traced.guess_ms(live) == {"tiny_causal_tree": pytest.approx(0.8)}
