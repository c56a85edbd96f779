"""The real engine obeys each of §24.14's nine decisions."""

import pytest

from gnusnode.base.constants import DRAFTERS
from tests.support.engines import Scripted, complete, ids, request_for, running_engine
from tests.support.traces import policy_service, policy_with

LENGTH = 10
_PLAIN = []


@pytest.fixture
async def ask(model, tmp_path):
    """Answers one request under a policy that moves some outputs, and checks the answer."""
    request = request_for(model, "Count from one to twenty.", max_tokens=LENGTH)
    if not _PLAIN:
        async with running_engine(model, []) as engine:
            _PLAIN.extend(ids(await complete(engine, request)))

    async def ask(drafter, outputs=None, feature="always", start="default", learn=None):
        node = policy_service(tmp_path, start=start)
        node.rollout.use(policy_with(outputs or {}, feature, start))
        async with running_engine(model, [drafter], node, learn) as engine:
            completion = await complete(engine, request)
            await engine.forget("default")
        assert ids(completion) == _PLAIN
        return completion.account

    return ask


def oracle(name="vtg_lookup", chance=0.99):
    return Scripted(lambda answer: _PLAIN[len(answer) : len(answer) + 1], name, chance)


def scheduled(account):
    return sum(stats.scheduled for stats in account.by_drafter.values())


async def test_drafter_selection(ask):
    assert scheduled(await ask(oracle()))
    assert not scheduled(await ask(oracle(), {"use vtg_lookup": -2}))


@pytest.mark.parametrize("allowed", [True, False])
async def test_a_request_may_name_a_drafter_that_only_the_operator_can_deny(
    model, tmp_path, allowed
):
    limits = {} if allowed else {"drafters": ("vtg_lookup",)}
    guesser = Scripted(lambda answer: [1000], "micro_diffusion")
    request = request_for(model, "Hello", max_tokens=3)
    async with running_engine(model, [guesser], policy_service(tmp_path, **limits)) as engine:
        assert not scheduled((await complete(engine, request)).account)
        named = await complete(engine, request, drafters=("micro_diffusion",))
    assert bool(scheduled(named.account)) == allowed


@pytest.mark.parametrize("names", [[*DRAFTERS], [*reversed(DRAFTERS)]])
async def test_a_request_that_names_every_drafter_gets_them_all_and_is_not_traced(
    model, tmp_path, names
):
    node = policy_service(tmp_path)
    off_by_default = Scripted(lambda answer: [1000], "micro_diffusion")
    request = request_for(model, "Count from one to twenty.", max_tokens=4)
    async with running_engine(model, [off_by_default], node) as engine:
        named = await complete(engine, request, drafters=tuple(names))
        await engine.forget("another")  # waits for the model's thread, which records traces
        assert scheduled(named.account)
        assert not node.buffer.waiting
        assert not scheduled((await complete(engine, request)).account)
        await engine.forget("another")
        assert node.buffer.waiting == 1


async def test_depth_by_role(ask):
    assert len((await ask(oracle(), {"depth": -2}, "role primary_draft")).by_position) == 3
    assert len((await ask(oracle(), {"depth": -2}, "role code")).by_position) > 3


async def test_threshold(ask):
    assert scheduled(await ask(oracle(chance=0.6)))
    assert not scheduled(await ask(oracle(chance=0.6), {"threshold": 4}))


async def test_branch_factor(ask):
    def both(answer):
        return [1000, *_PLAIN[len(answer) : len(answer) + 1]]

    tree = Scripted(both, "tiny_causal_tree", 0.5)
    two = await ask(tree, {"use tiny_causal_tree": 2})
    one = await ask(tree, {"use tiny_causal_tree": 2, "branches": -2})
    assert two.by_position[0][0] > two.passes
    assert one.by_position[0][0] <= one.passes


async def test_head_selection(ask):
    class Heads:
        name = "frozen_micro_mtp"

        def open(self, draft_request):
            return (
                oracle().open(draft_request) if draft_request.decisions.head == "general" else None
            )

    assert not scheduled(await ask(Heads()))
    assert scheduled(await ask(Heads(), {"head": 2}))


async def test_diffusion_use(ask):
    assert not scheduled(await ask(oracle("micro_diffusion")))
    assert scheduled(await ask(oracle("micro_diffusion"), {"use micro_diffusion": 2}))


async def test_rollback_weighting(ask):
    wrong = Scripted(lambda answer: [1000], chance=0.7)
    assert scheduled(await ask(wrong, {"rollback_weight": 4})) < scheduled(await ask(wrong))


async def test_scheduling_by_device_class(ask):
    narrow = await ask(oracle(), {"width": -4}, "device gentle")
    assert len(narrow.by_position) == 3
    assert (await ask(oracle(), {"width": -4}, "device flat")).passes < narrow.passes


async def test_shard_promotion(ask):
    verified_answers = []
    await ask(oracle(), learn=verified_answers.append)
    await ask(oracle(), {"promotion": -3}, learn=verified_answers.append)
    assert [verified.promotion for verified in verified_answers] == [1, 0]
