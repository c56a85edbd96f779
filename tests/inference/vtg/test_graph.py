from dataclasses import replace
from random import Random

import pytest

from gnusnode.base.constants import MB
from gnusnode.base.limits import DAY_S
from gnusnode.inference.vtg.edges import MAX_FANOUT
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.settings import VtgSettings
from gnusnode.inference.vtg.types import Anchor, EdgeKind
from tests.support.graphs import (
    ANSWER,
    FINGERPRINT,
    PROMPT,
    TENANTS,
    TOPIC,
    draft,
    graph_in,
    noise,
    teach,
    verified,
)


def chance(graph, tokens, start=len(PROMPT)):  # noqa: B008
    return graph.reader(TOPIC, start).follow(tokens, 1)[0].chance


def test_what_is_learned_is_drafted_at_once_and_nothing_is_written(tmp_path):
    graph = graph_in(tmp_path)
    assert draft(graph) == ()
    graph.learn(verified())
    assert draft(graph) == ANSWER
    assert not list(tmp_path.iterdir())


def test_the_longest_context_decides_between_two_continuations(tmp_path):
    graph = graph_in(tmp_path)
    teach(graph, [10, 11, 12, 13, 14, 15, 16, 50])
    teach(graph, [20, 21, 22, 23, 24, 15, 16, 60], times=5)
    assert draft(graph, 1, prompt=[10, 11, 12, 13, 14, 15, 16]) == (50,)
    assert draft(graph, 1, prompt=[99, 15, 16]) == (60,)


def test_a_chance_rises_with_accepts_and_falls_with_rejects(tmp_path):
    graph = graph_in(tmp_path)
    teach(graph, [7], times=1)
    once = chance(graph, PROMPT)
    teach(graph, [7], times=5)
    often = chance(graph, PROMPT)
    teach(graph, [8], times=5)
    assert once < often < 1
    assert chance(graph, PROMPT) == pytest.approx(6 / 11, abs=0.05)


def test_counts_decay_so_that_a_new_answer_overtakes_an_old_one(tmp_path):
    graph = graph_in(tmp_path, half_life=10)
    teach(graph, [7], times=100)
    teach(graph, [8], times=15)
    assert draft(graph, 1) == (8,)


def test_counts_decay_with_answers_and_not_with_time(tmp_path):
    now = [0.0]
    graph = Graph(tmp_path, VtgSettings(half_life=10), FINGERPRINT, TENANTS, clock=lambda: now[0])
    teach(graph)
    before = chance(graph, PROMPT)
    now[0] += 3650 * DAY_S
    graph.flush()
    assert chance(graph, PROMPT) == before
    teach(graph, [7], times=10, prompt=[6])
    assert chance(graph, PROMPT) < before


def test_a_state_keeps_its_strongest_edges(tmp_path):
    graph = graph_in(tmp_path)
    teach(graph, [7], times=3)
    for token in range(1000, 1040):
        graph.learn(verified([token]))
    followers = graph.reader(TOPIC, len(PROMPT)).follow(PROMPT, 100)
    assert len(followers) == MAX_FANOUT
    assert followers[0].token == 7


def test_forced_tokens_are_not_stored(tmp_path):
    graph = graph_in(tmp_path)
    graph.learn(replace(verified([7, 8]), forced=frozenset({len(PROMPT)})))
    assert draft(graph) == ()
    assert draft(graph, 1, prompt=[*PROMPT, 7]) == (8,)


def test_promotion_sets_the_share_of_new_states_that_are_stored(tmp_path):
    def stored(promotion):
        graph = graph_in(tmp_path)
        graph.learn(verified(noise(Random(1), 400), promotion=promotion))
        return graph.stats().edges

    assert stored(0) == 0
    assert stored(0.5) == pytest.approx(stored(1) / 2, rel=0.2)


def test_tenants_never_see_each_others_edges(tmp_path):
    graph = graph_in(tmp_path)
    teach(graph)
    assert draft(graph, topic=replace(TOPIC, tenant="acme")) == ()


def test_another_models_edges_lie_dormant_until_it_comes_back(tmp_path):
    graph = graph_in(tmp_path)
    teach(graph)
    graph.close()
    other = graph_in(tmp_path, b"another model")
    assert draft(other) == ()
    assert (other.stats().edges, other.stats().dormant_edges) == (0, graph.stats().edges)
    teach(other, [7, 8, 9])
    other.close()
    assert draft(graph_in(tmp_path)) == ANSWER


def test_a_full_shard_keeps_what_recurs_and_serves_a_reader_that_stays_open(tmp_path):
    graph, random = graph_in(tmp_path, budget_mb=1), Random(1)
    teach(graph, times=20)
    reader = graph.reader(TOPIC, len(PROMPT))
    for round_ in range(120):  # about three budgets
        graph.learn(verified(noise(random), round_))
        if round_ % 10 == 0:
            graph.learn(verified())
            graph.flush()
            assert graph.stats().bytes <= MB
    assert graph.stats().fault is None
    assert reader.follow(PROMPT, 1)[0].token == ANSWER[0]
    assert draft(graph) == ANSWER
    latest = noise(random)
    graph.learn(verified(latest, prompt=[6]))
    assert draft(graph, 100, prompt=[6]) == tuple(latest)


def test_notes_under_an_anchor_reject_each_other(tmp_path):
    graph, hole = graph_in(tmp_path), Anchor(EdgeKind.FILL_PATTERN, "a hole")
    for token in (5, 6, 5):
        graph.note(verified(), hole, token)
    assert graph.recall(TOPIC, hole) == [(5, 2, 1), (6, 1, 2)]
    assert graph.recall(TOPIC, replace(hole, label="another")) == []
    assert graph.stats().by_kind["fill_pattern"].edges == 2
