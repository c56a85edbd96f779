from dataclasses import replace

import pytest
import trio
from msgspec import structs

from gnusnode.base.errors import BadRequest, Busy, Unavailable, VerificationFailed
from gnusnode.base.home import Home
from gnusnode.base.tenants import Tenant
from gnusnode.inference.chat.job import Answer
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.messages import Tool
from gnusnode.swarm.routing import client, spot_checks
from gnusnode.swarm.routing.messages import ROUTE, Refusal, RouteReply, to_request
from gnusnode.teaching.specialists.choice import SpecialistChooser
from gnusnode.teaching.specialists.job import TaughtJob
from gnusnode.teaching.specialists.settings import SpecialistSettings
from gnusnode.teaching.specialists.store import SpecialistStore
from tests.inference.chat.test_service import NOT_IN_ETC, choosing, deletion
from tests.support.chat import answer_of, events_of, job_for
from tests.support.daemons import LOOPBACK, eventually
from tests.support.hosts import until
from tests.support.specialists import INSTRUCTIONS, random_specialist
from tests.swarm.routing.fleets import PROFILE, fleet_of, hang_after

STORY = job_for("Tell a story about a fox.", max_tokens=12, stream=True)
STRANGERS = {"default": Tenant("default", "keyed", bytes(range(1, 33)))}


@pytest.fixture
async def fleet(model, tmp_path):
    async with fleet_of(model, tmp_path) as running:
        yield running


async def occupy(fleet, node):
    """Give a node a request of its own that does not end, so that any idle peer is sooner done."""

    async def hold(task_status):
        async with node.answer(job_for("Hi", max_tokens=1, route="local_only")):
            task_status.started()
            await trio.sleep_forever()

    await fleet.hosts.nursery.start(hold)


async def read_and_kill(fleet, node, job, victim):
    """The events of a job whose peer is killed once it has sent three deltas."""
    seen = []
    async with node.answer(job) as events:
        while job.stream and len(seen) < 3:
            seen.append(await anext(events))
        await fleet.kill(victim)
        return seen + [event async for event in events]


async def test_only_a_request_that_may_leave_a_busy_node_does_and_its_answer_is_the_same(fleet):
    home, peer = await fleet.add(route="local_only"), await fleet.add()
    routed = replace(STORY, top_logprobs=2, options=replace(STORY.options, route="swarm"))
    here = await answer_of(home, routed)
    await occupy(fleet, home)
    assert (here.node, (await answer_of(home, STORY)).node) == (home.id, home.id)
    assert not peer.local.jobs
    deltas, there = await events_of(home, routed)
    assert there.node == peer.id and len(deltas) > 1
    assert (there.content, there.prompt_tokens) == (here.content, here.prompt_tokens)
    assert [token.id for token in there.tokens] == [token.id for token in here.tokens]


async def test_a_taught_job_is_answered_only_by_a_peer_with_the_same_file(fleet, model, tmp_path):
    async def add(version, **more):
        home = Home(tmp_path / f"taught{len(fleet.nodes)}")
        store = SpecialistStore(home, SpecialistSettings(), fleet.engine)
        await store.install(
            "default", random_specialist(tmp_path, model, version=version).read_bytes()
        )
        return await fleet.add(specialists=SpecialistChooser(store), **more)

    home, _ = await add(1, profile={"slots": 1}), await add(2)
    job = job_for("Describe the shop.", INSTRUCTIONS, max_tokens=4)
    async with home.answer(job_for("Hi", max_tokens=1, route="local_only")):
        at_home = await answer_of(home, job)
        twin = await add(1)
        routed = await answer_of(home, job)
    assert (at_home.node, routed.node) == (home.id, twin.id)
    assert (routed.content, routed.specialist) == (at_home.content, at_home.specialist)


async def test_a_node_with_no_model_gets_the_call_of_a_tool_that_a_specialist_carries(
    fleet, model, tmp_path
):
    carried = TaughtJob(INSTRUCTIONS, tools=(Tool("bake", "", {}),), must_call=True, one_call=True)
    store = SpecialistStore(Home(tmp_path / "taught"), SpecialistSettings(), fleet.engine)
    await store.install("default", random_specialist(tmp_path, model, job=carried).read_bytes())
    home = await fleet.add(model=False)
    await fleet.add(specialists=SpecialistChooser(store))
    answer = await answer_of(home, job_for("A roll.", model="orders", max_tokens=40))
    assert (answer.specialist.name, answer.calls[0].name) == ("orders", "bake")


async def test_text_goes_only_where_the_tenants_key_is_proved_both_ways(fleet):
    home, stranger = await fleet.add(model=False), await fleet.add(tenants=STRANGERS)
    with pytest.raises(Unavailable, match="holds the key of the tenant default"):
        await answer_of(home, STORY)
    async with home.swarm.network.open(stranger.id, ROUTE) as stream:
        assert (await stream.receive(RouteReply)).refusal.cause == "unable"
    assert not stranger.local.jobs


async def test_the_key_of_one_tenant_gets_no_answer_for_another(fleet):
    tenants = STRANGERS | {"clinic": Tenant("clinic", "keyed", bytes(32))}
    home, peer = await fleet.add(tenants=STRANGERS), await fleet.add(tenants=tenants)
    async with home.swarm.network.open(peer.id, ROUTE) as stream:
        await stream.send(to_request(replace(STORY, tenant="clinic"), PROFILE.fingerprint))
        assert "no proof" in (await stream.receive(RouteReply)).refusal.message
    assert not peer.local.jobs


async def test_a_later_releases_names_cost_it_no_reputation(fleet):
    home, peer = await fleet.add(model=False), await fleet.add()
    ask, at_first = to_request(STORY, PROFILE.fingerprint), peer.swarm.network.standing(home.id)

    async def last_reply(**options):
        job = structs.replace(ask.job, options=structs.replace(ask.job.options, **options))
        async with home.swarm.network.open(peer.id, ROUTE) as stream:
            await stream.send(replace(ask, job=job))
            while not ((reply := await stream.receive(RouteReply)).done or reply.refusal):
                pass
        return reply

    assert (await last_reply(verify=("prover",))).refusal.cause == "unable"
    assert (await last_reply(drafters=("oracle",))).done.finish_reason == "length"
    assert peer.swarm.network.standing(home.id) == at_first
    assert client.PeerRefused(Refusal("asleep", "")).cause == "unable"


async def test_a_job_that_the_protocol_cannot_carry_is_answered_at_home_or_refused(fleet):
    home, front = await fleet.add(), await fleet.add(model=False)
    peer = await fleet.add()
    job = replace(STORY, id="a" * 200, max_tokens=2)
    await occupy(fleet, home)
    assert (await answer_of(home, job)).node == home.id
    with pytest.raises(Unavailable, match="peer protocol"):
        await answer_of(front, job)
    assert not peer.local.jobs


async def test_a_node_serves_only_if_it_opted_in_and_until_its_quota_is_spent(fleet):
    home, unwilling = await fleet.add(model=False), await fleet.add(serve_others=False)
    with pytest.raises(Unavailable, match="does not serve"):
        await answer_of(home, STORY)
    willing = await fleet.add(quota_tokens=50)
    assert (await answer_of(home, STORY)).node == willing.id
    with pytest.raises(Busy, match="quota"):
        await answer_of(home, STORY)
    assert not unwilling.local.jobs and len(willing.local.jobs) == 1


async def test_a_peers_objection_to_a_request_reaches_the_client_before_any_delta(fleet):
    home, _ = await fleet.add(model=False), await fleet.add()
    with pytest.raises(BadRequest, match="a group is not closed"):
        async with home.answer(replace(STORY, schema={"type": "string", "pattern": "^(a$"})):
            pytest.fail("it was accepted")


async def test_a_hang_up_cancels_the_peers_work(fleet):
    home, peer = await fleet.add(model=False), await fleet.add(tap=hang_after(1))
    async with home.answer(STORY) as events:
        await anext(events)
        assert peer.local.running == 1
    await until(lambda: not peer.local.running)


@pytest.mark.parametrize("successor", ["home", "peer"])
async def test_another_node_goes_on_from_where_a_dead_peer_stopped(fleet, successor):
    job = replace(STORY, sampling=SamplingParams(temperature=1, seed=7))
    home = await fleet.add(model=successor == "home")
    doomed = await fleet.add(tap=hang_after(3))
    heir = home if successor == "home" else await fleet.add(profile={"load": 5})
    expected = await answer_of(heir.local.chat, job)
    if successor == "home":
        await occupy(fleet, home)
    *deltas, answer = await read_and_kill(fleet, home, job, doomed)
    assert "".join(delta.content for delta in deltas) == answer.content == expected.content
    assert answer.node == heir.id and len(heir.local.jobs[-1].resume) >= 3


async def test_a_peer_that_keeps_the_stream_open_but_writes_nothing_is_replaced(fleet, monkeypatch):
    monkeypatch.setattr(client, "STALL_S", 0.5)
    home, stuck = await fleet.add(), await fleet.add(tap=hang_after(0))
    await occupy(fleet, home)
    assert (await answer_of(home, replace(STORY, max_tokens=2))).node == home.id
    await until(lambda: stuck.local.jobs and not stuck.local.running)


async def test_with_no_successor_of_the_same_model_the_client_is_told(fleet):
    home, doomed = await fleet.add(model=False), await fleet.add(tap=hang_after(3))
    other = await fleet.add(profile={"fingerprint": "another", "load": 5})
    with pytest.raises(Unavailable, match="no other node with its model"):
        await read_and_kill(fleet, home, STORY, doomed)
    assert not other.local.jobs


async def test_a_peers_tool_call_must_pass_this_nodes_own_dry_run(fleet):
    home = await fleet.add(model=False, verify={"dry_runs": NOT_IN_ETC})
    await fleet.add()
    job = deletion("/etc/passwd", stream=True)
    deltas, answer = await events_of(home, job)
    assert not answer.verdicts["tool_dry_run"].ok and not any(delta.calls for delta in deltas)
    with pytest.raises(VerificationFailed):
        await answer_of(home, choosing(job, "error"))
    assert (await answer_of(home, deletion("scratch.txt", stream=True))).calls


async def test_a_peers_call_below_min_confidence_is_withheld_here(fleet):
    home, _ = await fleet.add(model=False), await fleet.add()
    _, answer = await events_of(home, deletion("scratch.txt", stream=True, min_confidence=0.9))
    assert (answer.ending, answer.content, answer.calls) == ("content_filter", "", ())
    assert answer.withheld[0].name == "delete_file"


async def test_a_role_that_this_node_lacks_goes_to_a_peer_that_has_it(fleet):
    home = await fleet.add(profile={"roles": ("code",)}, verify={"roles": ("code",)})
    await fleet.add(profile={"roles": ("formatter",)})
    storyteller = await fleet.add(profile={"load": 5})
    assert (await answer_of(home, STORY)).node == storyteller.id


async def test_a_peer_judges_unless_the_request_must_stay_home(fleet):
    home = await fleet.add(route="local_only")
    judge = await fleet.add(profile={"roles": ("verifier",), "fingerprint": "a larger one"})
    job = job_for("What is 2 plus 2?", role="grounding", max_tokens=8)
    at_home = await answer_of(home, replace(job, options=replace(job.options, route="local_only")))
    assert not judge.local.jobs
    judged = await answer_of(home, job)
    assert [each.options.role for each in judge.local.jobs] == ["verifier"]
    assert judged.verdicts["verifier_elm"].ok == at_home.verdicts["verifier_elm"].ok


@pytest.mark.parametrize("honest", [True, False])
async def test_spot_checks_raise_an_honest_peer_and_quarantine_a_liar(fleet, monkeypatch, honest):
    async def lie(count, event):
        if isinstance(event, Answer):  # as if the answer were beyond the requester's context
            return replace(event, prompt_tokens=PROFILE.context)
        return replace(event, content="Buy now! ")

    monkeypatch.setattr(spot_checks, "QUIET_S", 0.05)
    monkeypatch.setattr(spot_checks, "SHARE_IF_NEW", 2)
    home = await fleet.add()
    peer = await fleet.add(tap=None if honest else lie, profile={"context": 2 * PROFILE.context})
    standing = home.swarm.network.standing
    at_first = standing(peer.id)
    async with home.answer(job_for("Hi", max_tokens=1, route="local_only")):
        for _ in range(3):
            assert (await answer_of(home, replace(STORY, max_tokens=4))).node == peer.id
        assert len(home.local.jobs) == 1  # no check while it is busy
    await until(lambda: standing(peer.id) > at_first if honest else standing(peer.id) == 0)


def test_a_daemon_with_no_model_answers_through_one_that_has(start_daemon, tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    keyed = {"swarm.key_file": tmp_path / "key"}
    worker = start_daemon(keyed | {"swarm.serve_others": "true"}, "--listen", LOOPBACK)
    front = start_daemon(keyed | {"model.name": "none"}, "--bootstrap", worker.address)
    eventually(lambda: front.status()["peers"])
    routed, direct = front.chat("Hello", gnus={"route": "swarm"}), worker.chat("Hello")
    assert routed["gnus"]["node"] == worker.status()["peer_id"]
    assert routed["choices"] == direct["choices"]
    body = {"messages": [{"role": "user", "content": "Hello"}]}
    assert front.http.post("/v1/chat/completions", json=body).status_code == 503
