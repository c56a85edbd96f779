import json
import resource
import tracemalloc
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import trio

from gnusnode.base.errors import BadRequest, Busy, Forbidden, StorageError, Unavailable
from gnusnode.base.home import Home
from gnusnode.base.limits import DAY_S
from gnusnode.base.tenants import TenantSettings
from gnusnode.inference.api.backend import Download
from gnusnode.inference.api.openai.to_jobs import RequestDefaults
from gnusnode.inference.api.settings import ApiSettings
from gnusnode.inference.chat.job import Job, JobOptions
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.settings import ModelSettings
from gnusnode.teaching.examples.files import parse_example
from gnusnode.teaching.feedback import FLUSH_S, FeedbackStore
from gnusnode.teaching.feedback_log import KeptReader, SegmentedLog
from tests.support.examples import chat

BUDGET = 100_000
BOTH = TenantSettings(keep_feedback=True, keep_below_confidence=0.6, feedback_mb=BUDGET / 1e6)


@pytest.fixture
def store(tmp_path):
    return FeedbackStore(Home(tmp_path), {"shop": BOTH, "../..": BOTH, "bank": TenantSettings()})


async def post(store, text, answer="right", tenant="shop", **more):
    line = {"request": chat(text, **more), "answer": answer}
    await store.correct(line, RequestDefaults(tenant, ApiSettings(), ModelSettings()))


def serve(store, text, confidence, tenant="shop", learn=True):
    job = Job("", SamplingParams(), tenant=tenant, options=JobOptions(learn=learn))
    answer = SimpleNamespace(
        content="guess", calls=(), withheld=(), confidence=confidence, specialist=None
    )
    store.observe(json.dumps(chat(text)).encode(), job, answer)


async def lines_of(store, tenant="shop", reader=None):
    text = b"".join(Download(await store.read(tenant), {}).chunks())
    return list((reader or KeptReader()).lines(text.splitlines(), "the till"))


async def kept(store, tenant="shop"):
    return [
        (line["request"]["messages"][0]["content"].strip(), line.get("answer", {}).get("content"))
        for line in await lines_of(store, tenant)
    ]


def files(tmp_path):
    return sorted(tmp_path.rglob("*.jsonl"))


async def test_nothing_is_kept_for_a_tenant_that_has_not_opted_in(store, tmp_path):
    for tenant in "bank", "default":
        serve(store, "secret", 0.1, tenant)
        with pytest.raises(Forbidden, match=f"tenants.{tenant}.keep_feedback"):
            await post(store, "secret", tenant=tenant)
        assert await kept(store, tenant) == []
    assert not list(tmp_path.iterdir())


async def test_a_correction_is_private_and_outlives_the_process(store, tmp_path):
    await post(store, "question", user="alice@example.com", tenant="../..")
    assert await kept(FeedbackStore(Home(tmp_path), {}), "../..") == [("question", "right")]
    [path] = files(tmp_path)
    assert b"alice" not in path.read_bytes()
    assert [each.stat().st_mode & 0o077 for each in (path, *path.parents[:2])] == [0, 0, 0]


@pytest.mark.parametrize(
    ("text", "more", "cause"),
    [
        ("q", {"answer": None}, "right answer"),
        ("q", {"tool_choice": "required"}, "no tool"),
        ("q", {"tools": 3}, "`tools`"),
        ("long" * 5000, {}, "the limit is"),
    ],
    ids=["unanswered", "impossible", "malformed", "long"],
)
async def test_a_bad_correction_is_refused_by_its_cause(store, text, more, cause):
    with pytest.raises(BadRequest, match=cause):
        await post(store, text, **more)
    assert await kept(store) == []


async def test_only_unsure_answers_are_kept_and_a_correction_replaces_one(store):
    for text, confidence in ("sure", 0.6), ("bare", None), ("a", 0.5), ("b", 0.1), ("B", 0.1):
        serve(store, text, confidence)
    serve(store, "test", 0.1, learn=False)
    assert await kept(store) == [("a", None), ("b", None)]
    await post(store, "b", "first")
    await post(store, "b", "second")
    assert await kept(store) == [("b", "second"), ("a", None)]


async def test_unsure_answers_are_written_together_and_at_a_stop(store, tmp_path, autojump_clock):
    async with trio.open_nursery() as nursery:
        await nursery.start(store.run)
        serve(store, "a", 0.1)
        await trio.sleep(FLUSH_S / 2)
        assert not files(tmp_path)
        nursery.cancel_scope.cancel()
    assert await kept(FeedbackStore(Home(tmp_path), {})) == [("a", None)]


async def test_the_budget_drops_the_oldest_and_unsure_answers_push_out_no_correction(
    store, tmp_path, mock_clock
):
    await post(store, "corrected")
    for number in range(60):
        mock_clock.jump(DAY_S / 10)
        serve(store, str(number).ljust(2500), 0.1)
        lines = await kept(store)
        assert sum(path.stat().st_size for path in files(tmp_path)) <= BUDGET
    assert lines[0] == ("corrected", "right")
    assert 12 < len(lines) < 20
    assert [int(text) for text, _ in lines[1:]] == list(range(61 - len(lines), 60))


async def test_a_day_may_fill_the_store_only_once(store, mock_clock):
    with pytest.raises(Busy, match="feedback_mb"):
        for number in range(21):
            await post(store, str(number).ljust(5000))
    mock_clock.jump(1.1 * DAY_S)
    await post(store, "next day")
    assert (await kept(store))[-1][0] == "next day"


async def test_a_line_torn_by_a_power_cut_costs_only_itself_and_is_named(store, tmp_path):
    await post(store, "whole")
    await post(store, "torn")
    [path] = files(tmp_path)
    path.write_bytes(path.read_bytes()[:-20])
    await post(store, "later")
    assert [text for text, _ in await kept(store)] == ["whole", "later"]
    await lines_of(store, reader=(reader := KeptReader()))
    [note] = reader.notes()
    assert note.endswith(f"read: 1. The first is {path}, line 3, on the till.")


async def test_keeping_unsure_answers_too_costs_no_correction(store, tmp_path):
    before = FeedbackStore(Home(tmp_path), {"shop": replace(BOTH, keep_below_confidence=0)})
    for number in range(30):
        await post(before, str(number).ljust(2500))
        serve(store, f"unsure {number}".ljust(2500), 0.1)
    await post(store, "one more")
    assert sum(answer == "right" for _, answer in await kept(store)) == 31
    assert sum(path.stat().st_size for path in files(tmp_path)) <= BUDGET


async def test_the_later_correction_wins_though_the_clock_went_back(store, tmp_path):
    await post(store, "question", "first")
    [path] = files(tmp_path)
    path.write_bytes(path.read_bytes().replace(b'"kept_at": "2', b'"kept_at": "3'))
    await post(store, "question", "second")
    assert await kept(store) == [("question", "second")]


async def test_one_text_is_corrected_for_each_specialist_apart(store):
    await post(store, "broken", "old")
    await post(store, "broken", "refund", model="orders")
    await post(store, "broken", "repair", gnus={"specialist": "faults"})
    found = {line["specialist"]: line["answer"]["content"] for line in await lines_of(store)}
    assert found == {"orders": "refund", "faults": "repair"}


async def test_reading_holds_far_less_than_the_store_in_memory(store, tmp_path):
    lines = [json.dumps({"request": chat(f"{n}" * 2500), "answer": "ok"}) for n in range(1000)]
    log = SegmentedLog(Home(tmp_path).tenant_folder("feedback", "shop"), "corrections")
    log.append([line.encode() for line in lines], 10**8)
    tracemalloc.start()
    with closing(await store.read("shop")) as given:
        size = sum(map(len, iter(lambda: given.read(10_000), b"")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == sum(len(line) + 1 for line in lines) > 10 * peak


async def test_a_write_that_finds_no_room_is_refused_and_leaves_no_part(store, tmp_path):
    await post(store, "first")
    [path] = files(tmp_path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 30, limits[1]))
    try:
        with pytest.raises(OSError):
            SegmentedLog(path.parent, "corrections").append([b"{}".ljust(100)], BUDGET)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


async def test_a_newer_format_is_neither_read_nor_changed(store, tmp_path):
    await post(store, "first")
    [path] = files(tmp_path)
    path.write_bytes(newer := path.read_bytes().replace(b'"format": 1', b'"format": 2'))
    with pytest.raises(StorageError, match="newer gnusnode"):
        await store.read("shop")
    with pytest.raises(Unavailable):
        await post(store, "second")
    assert path.read_bytes() == newer


async def test_forgetting_erases_one_tenant_and_what_it_has_waiting(store):
    for tenant in "shop", "../..":
        await post(store, "question", tenant=tenant)
    serve(store, "waiting", 0.1)
    await store.forget("shop")
    assert (await kept(store), store.holds("shop")) == ([], False)
    assert await kept(store, "../..") == [("question", "right")]


async def test_a_correction_teaches_none_of_the_nodes_earlier_answers(store):
    said = chat("Two rolls.")["messages"]
    await post(store, "", messages=[*said, {"role": "assistant", "content": "wrong"}, *said])
    [line] = await lines_of(store)
    assert [turn.content for turn in parse_example(line).turns()] == ["right"]


@pytest.mark.parametrize("unsure", [0, 1, 2])
@pytest.mark.parametrize("corrected", [0, 1, 2])
async def test_a_store_of_few_lines_gives_them_all_back(store, corrected, unsure):
    for number in range(corrected):
        await post(store, f"corrected {number}")
    for number in range(unsure):
        serve(store, f"unsure {number}", 0.1)
    assert len(await kept(store)) == corrected + unsure
    await store.forget("shop")
    assert not await kept(store)
