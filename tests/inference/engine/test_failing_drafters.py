"""A drafter that fails is dropped. The others draft on, and the answer is the same."""

import math

import pytest

from gnusnode.base.constants import DRAFTERS
from gnusnode.inference.drafters.drafter import Guess
from gnusnode.inference.engine.request import SamplingParams
from tests.support.engines import FixedGovernor, complete, ids, oracle, request_for, running_engine

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"enum": [36, 63]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
GUESSERS = [name for name in DRAFTERS if name != "schema_rule"]


class Faulty:
    def __init__(self, name, guesser):
        self.name, self._guesser = name, guesser

    def open(self, draft_request):
        return self._guesser


def crash(*_):
    raise ZeroDivisionError


def crash_further_on_in_the_grammar(path):
    path.rule.advance(int(path.rule.allowed(2**14)[-1]))
    raise ZeroDivisionError


async def drafts_on_beside(model, faulty, **fields):
    request = request_for(model, "Ada Lovelace is 36. As JSON:", max_tokens=16, **fields)
    async with running_engine(model, []) as engine:
        plain = await complete(engine, request, speculation="off")
    sound = oracle(ids(plain))
    sound.name = "context_lookup" if faulty.name == "vtg_lookup" else "vtg_lookup"
    sound.chance = 0.85  # heads are not asked where a lookup is sure
    async with running_engine(model, [faulty, sound]) as engine:
        drafted = await complete(engine, request, learn=False)
    assert ids(drafted) == ids(plain)
    assert drafted.account.by_drafter[sound.name].accepted


@pytest.mark.parametrize("name", GUESSERS)
async def test_a_drafter_that_raises_is_asked_no_more(model, failed, name):
    await drafts_on_beside(model, Faulty(name, crash), sampling=SamplingParams(0.8, seed=3))
    assert failed() == {name: 1}


async def test_a_drafter_that_cannot_open_is_left_out(model, failed):
    faulty = Faulty("micro_diffusion", None)
    faulty.open = crash
    await drafts_on_beside(model, faulty)
    assert failed() == {"micro_diffusion": 1}


async def test_a_drafter_that_dies_while_walking_the_grammar_masks_nothing(model, failed):
    faulty = Faulty("micro_diffusion", crash_further_on_in_the_grammar)
    await drafts_on_beside(model, faulty, schema=PERSON)
    assert failed() == {"micro_diffusion": 1}


@pytest.mark.parametrize(
    "guesses",
    [
        None,
        [7],
        [Guess(-1, 0.9, 0)],
        [Guess(49152, 0.9, 0)],
        [Guess(7.0, 0.9, 0)],
        [Guess(7, math.nan, 0)],
        [Guess(7, 1.5, 0)],
        [Guess(7, None, 0)],
    ],
    ids=str,
)
async def test_what_is_no_guess_is_a_failure(model, failed, guesses):
    await drafts_on_beside(model, Faulty("context_lookup", lambda path: guesses))
    assert failed() == {"context_lookup": 1}


@pytest.mark.parametrize("wrong", [{"depth": None}, {"rollback_weight": None}, {"trust": None}])
async def test_wrong_decisions_change_no_answer(model, failed, wrong):
    request = request_for(model, "Repeat: a b c, a b c.", max_tokens=8)
    async with running_engine(model, []) as engine:
        plain = await complete(engine, request, speculation="off")
    async with running_engine(model, [oracle(ids(plain))], FixedGovernor(**wrong)) as engine:
        assert ids(await complete(engine, request, learn=False)) == ids(plain)
    assert failed()


async def test_a_failure_in_shadow_mode_loses_only_the_prediction(model, failed):
    request = request_for(model, "Hi", max_tokens=4, speculation="shadow", learn=False)
    async with running_engine(model, [oracle([7])], FixedGovernor(trust=None)) as engine:
        completion = await complete(engine, request)
    assert (len(completion.tokens), completion.shadow, failed()) == (4, None, {"tracing": 1})
