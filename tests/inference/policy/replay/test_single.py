from dataclasses import replace

import pytest

from gnusnode.inference.policy.calibration import log_odds
from gnusnode.inference.policy.costs import CONTEXT, FETCH_ROWS, GRAMMAR_MS, AnswerShape
from gnusnode.inference.policy.replay.single import LOOKUPS, replay
from gnusnode.inference.policy.replay.trace import TracedGuess, TracedPosition
from tests.support.traces import COSTS, OPEN, chain, trace_of

BARE = TracedPosition(1, ())


def test_with_nothing_drafted_replay_costs_what_plain_decoding_does():
    account = replay(trace_of(BARE, BARE, BARE), OPEN, COSTS)
    assert (account.tokens, account.passes) == (3, 3)
    assert account.priced_ms == pytest.approx(account.plain_ms) == 2 * COSTS(1)


def test_each_accepted_guess_skips_a_position_and_a_rejected_one_costs_its_row():
    account = replay(trace_of(BARE, chain(True, True, False), BARE, BARE, BARE), OPEN, COSTS)
    assert account.passes == 3
    assert account.priced_ms == pytest.approx(COSTS(4) + COSTS(1))
    assert account.by_position == ((1, 1), (1, 1), (1, 0))
    stats = account.by_drafter["vtg_lookup"]
    assert (stats.scheduled, stats.accepted) == (3, 2)


def test_the_guess_of_a_drafter_that_is_off_falls_to_its_runner_up():
    guess = TracedGuess(-1, "vtg_lookup", 3.0, 1, True, ("context_lookup", 2.0))
    trace = trace_of(TracedPosition(1, (guess,)), BARE)
    runner_up = replay(trace, replace(OPEN, drafters=frozenset({"context_lookup"})), COSTS)
    assert list(runner_up.by_drafter) == ["context_lookup"]
    assert replay(trace, replace(OPEN, drafters=frozenset()), COSTS).passes == 2


def test_a_head_is_asked_and_paid_for_only_after_likely_guesses():
    def account(odds, guess_ms):
        position = chain(True, True, odds=odds, drafter="frozen_micro_mtp")
        trace = trace_of(position, BARE, BARE, guess_ms={"frozen_micro_mtp": guess_ms})
        return replay(trace, replace(OPEN, depth=2), COSTS)

    for nudge, calls in (-0.1, 1), (0.1, 2):
        odds = log_odds(COSTS.head_floor) + nudge
        assert account(odds, 0).by_drafter["frozen_micro_mtp"].proposed == calls
        assert account(odds, 1).priced_ms - account(odds, 0).priced_ms == pytest.approx(calls)


def test_a_policy_without_heads_is_replayed_on_the_guesses_that_they_hid():
    position = chain(False, drafter="frozen_micro_mtp")
    trace = trace_of(position, BARE, guess_ms={"frozen_micro_mtp": 0}, lookups=(chain(True), BARE))
    assert replay(trace, OPEN, COSTS).passes == 2
    assert replay(trace, replace(OPEN, drafters=frozenset(LOOKUPS)), COSTS).passes == 1


def test_forced_tokens_need_no_logits_and_those_at_the_end_no_pass():
    costs = replace(COSTS, logits_ms=2.0, forced_ms=0.25)
    account = replay(trace_of(BARE, TracedPosition(4, ()), tail=2), OPEN, costs)
    assert account.tokens == 7
    assert account.priced_ms == pytest.approx(costs(4) - 3 * 0.25)
    assert account.plain_ms == pytest.approx(6 * costs(1) - 5 * 2.0)


def test_a_long_context_costs_every_row_and_a_narrow_choice_costs_no_output_layer():
    costs = replace(COSTS, logits_ms=2.0, forced_ms=0.25, position_ms=0.001)
    trace = trace_of(BARE, TracedPosition(4, ()))

    def priced(**shape):
        return replay(replace(trace, shape=AnswerShape(**shape)), OPEN, costs).priced_ms

    assert priced(context=CONTEXT + 1000) - priced() == pytest.approx(4 + FETCH_ROWS)
    assert priced(grammar=True, narrow=1) - priced() == pytest.approx(GRAMMAR_MS - 2.0)


def test_a_traced_tree_stands_in_for_the_head():
    trace = trace_of(
        chain(True, drafter="tiny_causal_tree"), BARE, guess_ms={"tiny_causal_tree": 0}
    )
    account = replay(trace, replace(OPEN, drafters=frozenset({"frozen_micro_mtp"})), COSTS)
    assert account.by_drafter["frozen_micro_mtp"].accepted == 1


def test_the_general_head_is_replayed_on_its_own_drafts():
    trace = trace_of(chain(False), BARE, general=(chain(True), BARE))
    assert replay(trace, OPEN, COSTS).passes == 2
    assert replay(trace, replace(OPEN, head="general"), COSTS).passes == 1
