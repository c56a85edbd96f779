"""Real hosts share really trained heads."""

import hashlib
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import trio

from gnusnode.base.errors import GnusError, Unavailable
from gnusnode.base.tenants import Tenant
from gnusnode.inference.drafters.heads.adoption import PeerHeadEvaluator
from gnusnode.inference.drafters.heads.recent_answers import RecentAnswers, RecordedAnswer
from gnusnode.inference.drafters.heads.store import HeadKey, HeadStore
from gnusnode.swarm.files.exchange import FileExchange
from gnusnode.swarm.learning.head_exchange import HeadExchange
from gnusnode.swarm.learning.head_offers import (
    HEADS,
    NOTICES,
    HeadNotice,
    Offer,
    OffersRequest,
    OfferStore,
    SealedListing,
    offer_domain,
)
from gnusnode.swarm.protocol import wire
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.swarm import Swarm
from tests.support.hosts import gossips, hosts_in, peer_id, until
from tests.support.trained_heads import heads_in, trained_heads

MTP = HeadKey("default", "frozen_micro_mtp", None)
DIFFUSION = MTP._replace(drafter="micro_diffusion")
VECTORS = Path(__file__).parents[3] / "protocols" / "vectors" / "heads.json"


@dataclass
class Peer:
    swarm: Swarm
    heads: HeadStore
    recent_answers: RecentAnswers
    exchange: HeadExchange

    def has_judged(self, data):
        return self.exchange.offer_store.knows("default", hashlib.sha256(data).hexdigest())

    async def ask(self, other, request):
        async with self.swarm.network.open(peer_id(other.swarm), HEADS) as stream:
            await stream.send(request)
            return await stream.receive(SealedListing)

    def holds(self, data):
        return MTP in self.heads.held and self.heads.path(MTP).read_bytes() == data


class Fleet:
    def __init__(self, hosts, model):
        self.hosts, self.model, self.trained = hosts, model, trained_heads(model)
        self.forgot = set()  # the names of peers that have forgotten the tenant

    async def start(self, name, *bootstrap, files=(), traffic=True, **options):
        heads, recent_answers = (
            heads_in(self.hosts.folder / name, self.model, *files),
            RecentAnswers(10**6),
        )

        def profile():
            return Profile(
                fingerprint=self.model.fingerprint.hex(), drafter_backends=tuple(heads.loaded)
            )

        swarm = self.hosts.build(name, *(p.swarm for p in bootstrap), profile=profile, **options)
        adoption = PeerHeadEvaluator(heads, recent_answers, self.states)
        files = FileExchange(swarm.network)
        exchange = HeadExchange(
            swarm.network, files, heads, adoption, lambda _: name not in self.forgot
        )
        peer = Peer(await self.hosts.run(swarm), heads, recent_answers, exchange)
        await self.hosts.nursery.start(exchange.run)
        if traffic:
            self.serve_traffic(peer)
        if bootstrap:
            await until(lambda: gossips(swarm) and gossips(bootstrap[0].swarm))
        return peer

    async def start_waiting(self, name, author, own):
        """A peer with a head of its own and no answers, that has seen the author's offer.

        The author's second head shows that: it is listed last, and is taken at once, on trial.
        """
        await author.exchange.publish(MTP)
        await author.exchange.publish(DIFFUSION)
        peer = await self.start(name, author, files=[own], traffic=False)
        await until(lambda: DIFFUSION in peer.heads.held)
        return peer

    def serve_traffic(self, peer):
        for verified in self.trained.verified_answers():
            peer.recent_answers.keep(verified)

    async def states(self, topic, tokens, start):
        """What the model gave for these answers before."""
        sample = next(s for s in self.trained.samples if s.recorded.tokens.tolist() == tokens)
        states = np.zeros((len(tokens) - start, sample.hidden.shape[1]), np.float32)
        states[sample.recorded.free - start] = sample.hidden
        return states


@pytest.fixture
def good(model):
    return trained_heads(model).files["frozen_micro_mtp"]


async def test_a_published_head_spreads_and_outlives_its_author(model, good, tmp_path):
    async with hosts_in(tmp_path) as hosts:
        fleet = Fleet(hosts, model)
        unpublished = fleet.trained.files["micro_diffusion"]
        author = await fleet.start("author", files=[good, unpublished])
        first = await fleet.start("first", author)
        await author.exchange.publish(MTP)
        await until(lambda: first.exchange.offer_store.offers("default"))
        assert first.holds(good)
        await hosts.stop(author.swarm)

        late = await fleet.start("late", first, traffic=False)
        await until(lambda: late.holds(good) and late.exchange.offer_store.unevaluated())
        fleet.serve_traffic(late)
        await until(lambda: not late.exchange.offer_store.unevaluated())
        assert "frozen_micro_mtp" in first.heads.loaded & late.heads.loaded
    restarted = OfferStore(first.heads.home, heads_in(tmp_path / "first", model))
    assert [each.signer for each in restarted.offers("default").values()] == [peer_id(author.swarm)]


async def test_a_head_on_trial_displaces_none_and_goes_if_it_fails(model, good, tmp_path):
    async with hosts_in(tmp_path) as hosts:
        fleet = Fleet(hosts, model)
        useless = fleet.trained.useless()
        author = await fleet.start(
            "author", files=[useless, fleet.trained.files["micro_diffusion"]]
        )
        fresh = await fleet.start("fresh", author, traffic=False)
        owner = await fleet.start_waiting("owner", author, good)
        await until(lambda: fresh.holds(useless))
        fleet.serve_traffic(fresh)
        await until(lambda: MTP not in fresh.heads.held and fresh.has_judged(useless))
        assert not fresh.heads.path(MTP).exists()
        assert owner.holds(good) and author.holds(useless)


async def test_a_head_is_still_on_trial_after_a_crash_as_it_was_installed(model, good, tmp_path):
    async with hosts_in(tmp_path) as hosts:
        fleet = Fleet(hosts, model)
        author = await fleet.start("author", files=[good])
        taker = await fleet.start("taker", author, traffic=False)
        install = taker.heads.install

        def install_and_copy_the_home(*head, **options):
            install(*head, **options)
            shutil.copytree(tmp_path / "taker", tmp_path / "copying")
            (tmp_path / "copying").rename(tmp_path / "crashed")

        taker.heads.install = install_and_copy_the_home
        await author.exchange.publish(MTP)
        await until((tmp_path / "crashed").exists)
    heads = heads_in(tmp_path / "crashed", model)
    [(head_key, envelope)] = OfferStore(heads.home, heads).unevaluated()
    assert (head_key, envelope.signer) == (MTP, peer_id(author.swarm))


async def test_a_request_for_a_head_itself_is_declined_at_no_cost(model, good, tmp_path):
    async with hosts_in(tmp_path) as hosts:
        fleet = Fleet(hosts, model)
        author = await fleet.start("author", files=[good])
        asker, network = await fleet.start("asker", author), author.swarm.network
        tag, standing = network.keys.tag("default"), network.standing(peer_id(asker.swarm))
        assert await asker.ask(author, OffersRequest(tag))
        with pytest.raises(Unreachable):
            await asker.ask(author, OffersRequest(tag, author.heads.held[MTP].hash))
        assert network.standing(peer_id(asker.swarm)) == standing


async def test_a_head_that_loses_here_is_declined_and_a_broken_one_costs_its_author(
    model, good, tmp_path
):
    async with hosts_in(tmp_path) as hosts:
        fleet = Fleet(hosts, model)
        useless = fleet.trained.useless()
        author = await fleet.start("author", files=[useless])
        judge = await fleet.start("judge", author)
        network = judge.swarm.network
        await author.exchange.publish(MTP)
        await until(lambda: judge.has_judged(useless))
        assert not judge.heads.loaded

        standing = network.standing(peer_id(author.swarm))
        junk, head = b"junk" * 1000, author.heads.held[MTP]
        author.heads.path(MTP).write_bytes(junk)
        head.hash, head.size_bytes = hashlib.sha256(junk).hexdigest(), len(junk)
        await author.exchange.publish(MTP)
        await until(lambda: network.standing(peer_id(author.swarm)) < standing)
        assert not judge.heads.loaded


async def test_an_evaluation_that_is_cut_short_decides_nothing(model, good, tmp_path):
    async with hosts_in(tmp_path) as hosts:
        fleet, cut_short = Fleet(hosts, model), []

        async def reloading(*text):
            cut_short.append(text)
            raise Unavailable("The node is stopping or reloading.")

        fleet.states = reloading
        author = await fleet.start("author", files=[good])
        judge = await fleet.start("judge", author)
        await author.exchange.publish(MTP)
        await until(lambda: cut_short)
        assert not judge.has_judged(good)


async def test_a_member_without_the_tenants_key_gets_nothing(model, good, tmp_path):
    def tenants(key):
        return {"default": Tenant("default", "keyed", key)}

    async with hosts_in(tmp_path) as hosts:
        fleet = Fleet(hosts, model)
        author = await fleet.start("author", files=[good], tenants=tenants(b"a" * 32))
        outsider = await fleet.start("outsider", author, tenants=tenants(b"b" * 32))
        await author.exchange.publish(MTP)
        tag = author.swarm.network.keys.tag("default")  # any member can read it from the notice
        with pytest.raises(Unreachable):
            await outsider.ask(author, OffersRequest(tag))


async def test_peers_do_not_refill_a_tenant_that_was_forgotten(model, good, tmp_path):
    async with hosts_in(tmp_path) as hosts:
        fleet = Fleet(hosts, model)
        author = await fleet.start("author", files=[good, fleet.trained.files["micro_diffusion"]])
        peer = await fleet.start_waiting("peer", author, fleet.trained.useless())
        fleet.forgot.add("peer")
        fleet.serve_traffic(peer)
        await until(lambda: not peer.exchange.offer_store.unevaluated())  # offers come first
        assert not peer.has_judged(good)


async def test_a_private_tenant_cannot_publish(model, good, tmp_path):
    async with hosts_in(tmp_path) as hosts:
        alone = await Fleet(hosts, model).start("alone", files=[good], key=None)
        with pytest.raises(GnusError, match="shares nothing"):
            await alone.exchange.publish(MTP)


def test_a_head_must_beat_the_one_in_use(model, good, tmp_path):
    fleet = Fleet(None, model)
    heads, recent_answers = heads_in(tmp_path, model, good), RecentAnswers(10**6)
    for verified in fleet.trained.verified_answers():
        recent_answers.keep(verified)
    twin = fleet.trained.altered(relabel=lambda label: replace(label, role="code"))
    consider = PeerHeadEvaluator(heads, recent_answers, fleet.states).consider
    ruling = trio.run(consider, MTP._replace(role="code"), heads.parse(twin), twin)
    assert ruling.score == ruling.incumbent
    assert not ruling.adopted


def test_short_answers_to_long_prompts_are_enough_to_judge_a_head():
    def answers(count):
        one = RecordedAnswer(Mock(), np.zeros(411, np.int32), 400, np.arange(400, 411))
        return Mock(recent=lambda *_: [one] * count)

    judges = [PeerHeadEvaluator(Mock(), answers(count), Mock()) for count in (25, 26)]
    assert [judge.can_judge(MTP) for judge in judges] == [False, True]


def test_the_published_vectors_hold():
    vectors = json.loads(VECTORS.read_text())
    keys = Keys({"default": Tenant("default", "keyed", bytes.fromhex(vectors["tenant_key"]))})
    tag, offer = keys.tag("default"), Offer(**vectors["offer"])
    assert (tag.hex(), offer_domain(tag)) == (vectors["tag"], vectors["domain"])
    envelope = wire.decode(bytes.fromhex(vectors["envelope"]), wire.Envelope, 1024)
    assert wire.verify(envelope, vectors["domain"], Offer, 512) == offer
    assert wire.encode(HeadNotice(tag, offer.hash)).hex() == vectors["notice"]
    assert len(vectors["notice"]) // 2 <= NOTICES.max_bytes
    assert wire.encode(OffersRequest(tag)).hex() == vectors["ask_for_listing"]
    for rejected in vectors["rejected_offers"].values():
        with pytest.raises(wire.BadPeer):
            wire.decode(bytes.fromhex(rejected), Offer, 512)
