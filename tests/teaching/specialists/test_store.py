"""The store and the chat service, on the real engine."""

import math
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import trio

from gnusnode.base.errors import BadRequest, ModelError, Unavailable, VerificationFailed
from gnusnode.base.home import Home
from gnusnode.base.tenants import Tenant
from gnusnode.inference.chat.service import ChatService
from gnusnode.inference.drafters.heads.store import write_file
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model import sentence_encoder
from gnusnode.inference.model.messages import Omitted, Tool
from gnusnode.inference.verifiers.settings import VerifySettings
from gnusnode.teaching.specialists.card import Card, write_specialist
from gnusnode.teaching.specialists.choice import SpecialistChooser
from gnusnode.teaching.specialists.job import TaughtJob
from gnusnode.teaching.specialists.settings import SpecialistSettings
from gnusnode.teaching.specialists.store import SpecialistStore
from tests.support.chat import TENANTS, answer_of, events_of, job_for
from tests.support.engines import running_engine
from tests.support.specialists import INSTRUCTIONS, idle_head, random_specialist


def order(question="Describe the shop.", system=INSTRUCTIONS, **fields):
    return job_for(question, system, **{"max_tokens": 6} | fields)


def ids(answer):
    return [token.id for token in answer.tokens]


@pytest.fixture
def node(model, tmp_path):
    @asynccontextmanager
    async def start(**settings):
        tenants = TENANTS | {"other": Tenant("other", "private", bytes(32))}
        async with running_engine(model) as engine, trio.open_nursery() as nursery:
            store = SpecialistStore(Home(tmp_path / "home"), SpecialistSettings(**settings), engine)
            await store.load_all(tenants)
            chooser = SpecialistChooser(store)
            chat = ChatService(engine, tenants, VerifySettings(), "here", specialists=chooser)
            await nursery.start(chat.run)
            yield store, chat
            nursery.cancel_scope.cancel()

    return start


@pytest.fixture
def file(model, tmp_path):
    return lambda **fields: random_specialist(tmp_path, model, **fields).read_bytes()


async def test_only_its_family_and_its_name_reach_a_specialist(node, file):
    others = [order(system="You sell shoes."), order(system=None), order(tenant="other")]
    async with node() as (store, chat):
        bare, *before = [await answer_of(chat, job) for job in (order(), *others)]
        await store.install("default", file())
        taught = await answer_of(chat, order())
        after = [await answer_of(chat, job) for job in (*others, order(specialist=False))]
        named = [await answer_of(chat, order(system=None, model="orders"))]
        named += [await answer_of(chat, order(system=None, specialist="orders"))]
        with pytest.raises(BadRequest, match="tenant other has: none"):
            await answer_of(chat, order(tenant="other", specialist="orders"))
    assert (taught.specialist.name, taught.specialist.version) == ("orders", 1)
    assert ids(taught) != ids(bare) and taught.cached_tokens == 0
    assert list(map(ids, after)) == list(map(ids, [*before, bare]))
    assert {(each.specialist, each.confidence) for each in after} == {(None, None)}
    assert [each.specialist for each in named] == [taught.specialist] * 2


async def test_the_prompt_leaves_out_only_text_that_says_what_was_taught(node, file):
    async with node() as (store, chat):
        await store.install("default", file(omitted=Omitted(INSTRUCTIONS)))
        short, whole = [await answer_of(chat, order(specialist=each)) for each in (None, False)]
        changed = await answer_of(chat, order(system=INSTRUCTIONS + " Shout.", model="orders"))
        edited = await answer_of(
            chat, order(system=INSTRUCTIONS.replace("price", "prise") + "\r\n")
        )
        dated = await answer_of(chat, order(system=f"Today is 2 May 2031. {INSTRUCTIONS}"))
    assert short.prompt_tokens < whole.prompt_tokens - 10
    assert changed.prompt_tokens >= whole.prompt_tokens
    assert (edited.prompt_tokens, ids(edited)) == (short.prompt_tokens, ids(short))
    assert dated.specialist and short.prompt_tokens + 8 < dated.prompt_tokens < whole.prompt_tokens


async def test_a_strict_client_gets_the_taught_call_with_nulls_for_what_it_lacks(node, file):
    size = {"size": {"enum": ["s", "l"]}}
    closed = {"type": "object", "additionalProperties": False}
    optional = {"properties": size | {"rush": {"type": "boolean"}}, "required": ["size"]}
    strict = {"properties": size | {"rush": {"type": ["boolean", "null"]}}}
    bake = Tool("bake", "Bake.", closed | optional)
    strict_bake = Tool("bake", "Bake.", closed | strict | {"required": ["size", "rush"]})
    wrap = Tool("wrap", "Wrap.", closed | {"properties": size})
    taught = TaughtJob(INSTRUCTIONS, tools=(bake,), must_call=True, one_call=True)
    call = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60}
    async with node() as (store, chat):
        await store.install(
            "default", file(gain=0, job=taught, omitted=Omitted(INSTRUCTIONS, (bake,)))
        )
        close = SamplingParams(logit_bias=((chat.engine.model.tokenizer.encode('"}')[0], 100),))
        call["sampling"] = close
        plain = await answer_of(
            chat, order(system=None, model="orders", max_tokens=60, sampling=close)
        )
        deltas, padded = await events_of(chat, order(tools=(strict_bake,), stream=True, **call))
        call |= {"tool_choice": "named", "named_tool": "wrap"}
        added = await answer_of(chat, order(tools=(bake, wrap), **call))
    [written], [given] = plain.calls, padded.calls
    assert (ids(padded), padded.prompt_tokens) == (ids(plain), plain.prompt_tokens)
    assert "rush" not in written.arguments
    assert given.parsed_arguments() == written.parsed_arguments() | {"rush": None}
    assert "".join(part.arguments for each in deltas for part in each.calls) == given.arguments
    assert added.specialist and added.calls[0].name == "wrap"


async def test_confidence_is_the_same_with_speculation_on_and_off(node, file):
    job = order(schema={"enum": ["roll, roll", "roll, loaf"]}, model="orders", max_tokens=16)
    async with node() as (store, chat):
        await store.install("default", file())
        on, off = [
            await answer_of(chat, replace(job, options=replace(job.options, speculation=mode)))
            for mode in ("on", "off")
        ]
        scored = await answer_of(chat, replace(job, top_logprobs=0))
        cut = await answer_of(chat, replace(job, max_tokens=1))
        await store.install("default", file(version=2, calibration=None))
        uncalibrated = await answer_of(chat, job)
    chance = math.exp(sum(token.logprob for token in scored.tokens))
    assert on.confidence == off.confidence == pytest.approx(chance, abs=1e-3)
    assert (cut.confidence, uncalibrated.confidence) == (0, None)


async def test_an_answer_below_min_confidence_fails_and_its_call_is_withheld(node, file):
    size = {"type": "object", "properties": {"size": {"enum": ["s", "l"]}}, "required": ["size"]}
    call = {"tools": (Tool("bake", "Bake.", size),), "tool_choice": "required", "model": "orders"}
    call |= {"parallel_tool_calls": False, "max_tokens": 40, "stream": True, "verify": ()}
    async with node() as (store, chat):
        await store.install("default", file())
        sure = await answer_of(chat, order(**call, min_confidence=0.0))
        deltas, unsure = await events_of(chat, order(**call, min_confidence=1.0))
        with pytest.raises(VerificationFailed, match="has no confidence"):
            await answer_of(chat, order(specialist=False, min_confidence=0.1, on_failure="error"))
    assert sure.calls and sure.verdicts["confidence"].ok
    assert not unsure.calls and not any(delta.calls for delta in deltas)
    assert f"{unsure.confidence:g}" in unsure.verdicts["confidence"].detail


async def test_a_request_that_has_begun_ends_on_the_version_that_it_began_with(node, file):
    async with node() as (store, chat):
        await store.install("default", file())
        expected = await answer_of(chat, order(max_tokens=24))
        async with chat.answer(order(max_tokens=24, stream=True)) as events:
            await anext(events)
            await store.install("default", file(version=2))
            *_, answer = [event async for event in events]
        later = await answer_of(chat, order(max_tokens=24))
    assert (ids(answer), answer.specialist) == (ids(expected), expected.specialist)
    assert later.specialist.version == 2 and ids(later) != ids(expected)


async def test_versions_outlast_a_restart_and_a_rollback_swaps_them(node, file):
    async with node() as (store, _):
        await store.install("default", file())
        with pytest.raises(BadRequest, match="no earlier version"):
            await store.rollback("default", "orders")
        for _ in range(2):  # The same file again must not displace the previous version.
            await store.install("default", file(version=2))
    async with node() as (store, _):
        assert store.get("default", "orders").card.version == 2
        assert [(await store.rollback("default", "orders")).card.version for _ in "abc"] == [
            1,
            2,
            1,
        ]
        assert store.next_version("default", "orders") == 3
        await store.remove("default", "orders")
        assert not store.held and not list(store.path("default", "orders").parent.iterdir())


async def test_of_two_specialists_for_one_family_the_later_taught_serves(node, file):
    async with node() as (store, chat):
        await store.install("default", file(name="later", created=2))
        await store.install("default", file(name="sooner", created=1))
        assert chat.pin(order()).options.specialist.startswith("later@")
        assert chat.pin(order(system=None)).options.specialist is False
        with pytest.raises(BadRequest, match="another version"):
            await answer_of(chat, order(specialist="later@" + "0" * 64))


async def test_a_new_specialist_does_not_take_over_the_job_of_another(node, file):
    async with node() as (store, chat):
        await store.install("default", file(created=1))
        with pytest.raises(ModelError, match="faults would take over requests that orders answers"):
            await store.install("default", file(name="faults", created=2))
        await store.install("default", file(version=2, created=3))
        assert chat.pin(order()).options.specialist.startswith("orders@")
        assert store.names("default") == {"orders"}


async def test_one_that_the_fleet_has_yet_to_deliver_gives_an_error(node, file):
    async with node() as (store, chat):
        store.awaited = {("default", "orders")}
        with pytest.raises(Unavailable, match="not installed yet"):
            await answer_of(chat, order(model="orders"))
        await store.install("default", file())
        assert (await answer_of(chat, order(model="orders"))).specialist


async def test_a_file_that_was_refused_is_kept_when_another_replaces_it(node, file):
    async with node() as (store, _):
        path = store.path("default", "orders")
    write_file(path, foreign := file(model="00"))
    async with node() as (store, _):
        await store.install("default", file(version=2))
        assert store.previous("default", "orders").read_bytes() == foreign


async def test_a_specialist_without_an_adapter_is_served(node, model, tmp_path):
    write_specialist(tmp_path / "bare.gguf", Card("orders", 1, model.fingerprint.hex()), None)
    async with node() as (store, chat):
        await store.install("default", (tmp_path / "bare.gguf").read_bytes())
        named, bare = [await answer_of(chat, order(model=name)) for name in ("orders", None)]
    assert (named.specialist.name, bare.specialist) == ("orders", None)
    assert ids(named) == ids(bare)


async def test_specialists_share_the_encoder_that_they_carry_outside_the_budget(
    node, file, monkeypatch
):
    data = file(output_head=idle_head())
    monkeypatch.setattr(sentence_encoder, "_shared", None)
    monkeypatch.setattr(sentence_encoder, "_convert", lambda: pytest.fail("It needs the model."))
    async with node(budget_mb=5) as (store, _):
        await store.install("default", data)
        shared = sentence_encoder.load_encoder()
        await store.install("other", data)
        assert sentence_encoder.load_encoder() is shared


async def test_a_file_with_another_encoder_is_refused(node, file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sentence_encoder.load_encoder(), "data", b"another")
        data = file(output_head=idle_head())
    async with node() as (store, _):
        with pytest.raises(ModelError, match=r"encoder is .* of another kind"):
            await store.install("default", data)


def flipped(data):
    return data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: flipped(file(version=2)), "checksum"),
        (lambda file: file(version=2)[:-500], "damaged"),
        (lambda file: b"", "GGUF"),
        (lambda file: flipped(file(version=2, head=bytes(999))), "its head's checksum"),
        (lambda file: file(version=2, head=bytes(10**7))[: -(10**7)], "too short for its head"),
        (lambda file: file(version=2, model="00"), "orders was taught on another model"),
        (lambda file: file(version=2, format=3), "format 3"),
        (lambda file: file(name="second"), "second takes .* specialists.budget_mb"),
    ],
)
async def test_a_bad_file_is_refused_with_its_cause_and_nothing_changes(node, file, spoil, cause):
    async with node(budget_mb=1) as (store, chat):
        installed = await store.install("default", file())
        with pytest.raises(ModelError, match=cause):
            await store.install("default", spoil(file))
        assert (await answer_of(chat, order(max_tokens=1))).specialist.hash == installed.hash
        assert [path.name for path in store.path("default", "x").parent.iterdir()] == [
            "orders.gguf"
        ]


@pytest.mark.parametrize(
    ("spoil", "was_loaded"), [(flipped, True), (flipped, False), (lambda data: b"", True)]
)
async def test_a_damaged_file_gives_its_requests_an_error_until_it_is_rolled_back(
    node, file, tmp_path, spoil, was_loaded
):
    async with node() as (store, _):
        for version in 1, 2:
            await store.install("default", file(version=version))
        path = store.path("default", "orders")
    path.write_bytes(spoil(path.read_bytes()))
    if not was_loaded:
        shutil.rmtree(tmp_path / "home/jobs")
    named = [order(system=None, model=name) for name in ("orders", "Orders", "orders:latest")]
    async with node() as (store, chat):
        assert "orders.gguf" in store.refused[path]
        for job in order(), order(system=f"{INSTRUCTIONS}\n"), order(specialist="orders"), *named:
            with pytest.raises(Unavailable, match="specialist orders, which cannot answer"):
                await answer_of(chat, job)
        assert (await answer_of(chat, order(system="Be brief.", max_tokens=1))).specialist is None
        assert (await store.rollback("default", "orders")).card.version == 1
        assert not store.refused
        assert all(chat.assign(job).options.specialist == "orders" for job in named)
