"""A lone node, from traces to a promoted policy, and the operator's commands."""

import json
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import trio

from gnusnode.base.errors import BadRequest, StorageError
from gnusnode.base.home import VersionedJsonFile
from gnusnode.inference.policy.learning.learner import MAX_OPENINGS
from gnusnode.inference.policy.outcome import Outcome, SpeculationStats
from gnusnode.inference.policy.store import FILE
from gnusnode.inference.policy.weights import Policy
from gnusnode.node.admin.policy import policy_controls
from tests.support.traces import SITUATION, answer, policy_service, policy_with

START = Policy.of("fixed").hash


@asynccontextmanager
async def running(node):
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            await nursery.start(node.run, lambda: True, trio.lowlevel.checkpoint)
            yield node
            nursery.cancel_scope.cancel()


async def serve_until(node, condition):
    for seed in range(10_000):
        if condition():
            return
        if node.wants_trace():
            node.record(answer(seed))
        await trio.sleep(0.02)


async def test_a_lone_node_learns_promotes_and_keeps_it_across_a_restart(tmp_path):
    async with running(policy_service(tmp_path)) as node:
        before = node.decide(SITUATION)
        await serve_until(node, lambda: node.decide(SITUATION).threshold < 0.8)
    assert before.threshold == pytest.approx(0.9)
    assert node.status()["history"][-1]["active"] > node.status()["history"][-1]["start"]
    restarted = policy_service(tmp_path)
    assert restarted.status() == node.status() | {"traces": 0}
    assert restarted.decide(SITUATION) == node.decide(SITUATION)
    assert restarted.decide(replace(SITUATION, family="never tried")) == before


async def test_a_policy_that_was_stored_with_no_scope_serves_every_request(tmp_path):
    node = policy_service(tmp_path)
    node.rollout.use(policy_with({"depth": 1}, start="fixed"))
    await node.save()
    file = VersionedJsonFile(tmp_path / FILE, dict)
    file.write({key: value for key, value in file.read().items() if key != "scope"})
    assert policy_service(tmp_path).decide(SITUATION).depth == 8


async def test_without_new_traffic_learning_stops(tmp_path):
    async with running(policy_service(tmp_path)) as node:
        for seed in range(4):
            node.record(answer(seed))
        while node.status()["generation"] < MAX_OPENINGS:  # noqa: ASYNC110
            await trio.sleep(0.02)
        await trio.sleep(0.5)
        assert node.status()["generation"] == MAX_OPENINGS


async def test_with_learning_off_no_generation_opens(tmp_path):
    async with running(policy_service(tmp_path, learn=False)) as node:
        await serve_until(node, lambda: node.status()["traces"] > 20)
        assert not node.generations.scores
        assert node.status()["candidate"] == START


async def test_with_promotion_off_the_candidate_waits_for_the_operator(tmp_path):
    async with running(policy_service(tmp_path, promote=False)) as node:
        history = lambda: node.status()["history"]  # noqa: E731
        await serve_until(node, lambda: any(m["candidate"] > 1.03 * m["start"] for m in history()))
    assert node.hash == START
    await policy_controls(node)["policy/pin"]({"policy": "candidate"})
    assert node.hash == node.status()["candidate"] != START


async def test_slow_live_answers_roll_a_promotion_back_if_they_are_a_fair_test(tmp_path):
    async with running(policy_service(tmp_path)) as node:
        await serve_until(node, lambda: node.hash != START)

    def serve_slowly(learn=True, shared=0):
        slow = SpeculationStats(24, 24, {}, (), priced_ms=400.0, plain_ms=250.0, shared=shared)
        for _ in range(20):
            node.observe(Outcome("default", SITUATION, node.hash, slow, {}, {}, learn))

    serve_slowly(learn=False)
    serve_slowly(shared=5)
    assert node.hash != START
    serve_slowly()
    assert node.hash == START


async def test_rollback_steps_back_one_policy_at_a_time_and_pins(tmp_path):
    node = policy_service(tmp_path)
    first, second = policy_with({"depth": 1}), policy_with({"depth": 2})
    node.rollout.use(first)
    node.rollout.use(second)
    rollback = policy_controls(node)["policy/rollback"]
    assert (await rollback({}))["hash"] == first.hash
    assert policy_service(tmp_path).status()["pinned"]
    assert (await rollback({}))["hash"] == START
    with pytest.raises(BadRequest, match="none before it"):
        await rollback({})


async def test_pinning_an_unknown_policy_lists_the_known_ones(tmp_path):
    with pytest.raises(BadRequest, match=START[:12]):
        await policy_controls(policy_service(tmp_path))["policy/pin"]({"policy": "nonsense"})


async def test_choosing_another_start_begins_again(tmp_path):
    node = policy_service(tmp_path)
    node.rollout.use(policy_with({"depth": 1}, start="fixed"))
    await node.save()
    assert policy_service(tmp_path, start="default").hash == Policy.of("default").hash


@pytest.mark.parametrize("damage", ["{", '{"format": 1, "parent": "AAAA", "ballots": []}'])
def test_a_damaged_file_is_set_aside(tmp_path, damage):
    (tmp_path / FILE).write_text(damage)
    assert policy_service(tmp_path).hash == START
    assert (tmp_path / f"{FILE}.damaged").read_text() == damage


def test_a_file_from_a_newer_release_is_left_alone(tmp_path):
    (tmp_path / FILE).write_text(json.dumps({"format": 99}))
    with pytest.raises(StorageError, match="newer"):
        policy_service(tmp_path)
