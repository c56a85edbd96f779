"""Heads that are fitted to tiny jobs on the real model, and served by the chat service."""

import json
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import trio

from gnusnode.base.home import Home
from gnusnode.inference.api.openai import usage
from gnusnode.inference.chat.service import ChatService
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.engine.step import RunningBatch
from gnusnode.inference.model.forward import CacheFull
from gnusnode.inference.model.llama.kernel_selection import open_context
from gnusnode.inference.model.messages import Message, Tool, ToolCall
from gnusnode.inference.model.settings import ModelSettings
from gnusnode.inference.output_head.head import HeadVariant
from gnusnode.inference.verifiers.settings import VerifySettings
from gnusnode.swarm.routing.messages import from_done, to_done
from gnusnode.teaching.output_head import fit
from gnusnode.teaching.output_head.features import WHOLE_PROMPT, ExampleFeatures, FeatureReader
from gnusnode.teaching.output_head.fit import fit_head
from gnusnode.teaching.specialists.card import Card, read_specialist, write_specialist
from gnusnode.teaching.specialists.choice import SpecialistChooser
from gnusnode.teaching.specialists.job import TaughtJob
from gnusnode.teaching.specialists.settings import SpecialistSettings
from gnusnode.teaching.specialists.store import SpecialistStore
from tests.inference.model.kernels import tiny
from tests.support.chat import TENANTS, answer_of, job_for
from tests.support.engines import running_engine
from tests.support.specialists import random_specialist

ITEMS = ["tea", "latte", "muffin"]
NAMES = ["Ann", "Bob", "Carla", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivo"]
WORDINGS = ["One {} for {} please", "I would like a {} for {}", "Get a {}, the name is {}"]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)} | {
        "additionalProperties": False
    }


def order(text, items=ITEMS, **fields):
    schema = record(item={"enum": items}, name={"type": "string"})
    return job_for(text, "Take the order.", schema=schema, specialist="job", **fields)


def ordered(text, item, name):
    return order(text), json.dumps({"item": item, "name": name}), ()


ORDERS = [
    ordered(wording.format(item, NAMES[at % 9]), item, NAMES[at % 9])
    for at, (wording, item, _) in enumerate(product(WORDINGS, ITEMS, range(2)))
]


def features_of(model, examples, encode=False, adapter=None):
    async def read():
        async with running_engine(model) as engine:
            loaded = adapter and await engine.load_adapter(adapter)
            reader = FeatureReader(engine, encode=encode, adapter=loaded)
            return [await reader.read(*example) for example in examples]

    return [ExampleFeatures.from_bytes(each.to_bytes()) for each in trio.run(read)]


def card_of(model, head):
    return Card(
        "job", 1, model.fingerprint.hex(), omitted=WHOLE_PROMPT, output_head=head.to_bytes()
    )


@asynccontextmanager
async def serving(model, folder, head, weights=None, job=None, **settings):
    write_specialist(folder / "job.gguf", replace(card_of(model, head), job=job), weights)
    async with running_engine(model, **settings) as engine, trio.open_nursery() as nursery:
        store = SpecialistStore(Home(folder / "home"), SpecialistSettings(), engine)
        await store.install("default", (folder / "job.gguf").read_bytes())
        chooser = SpecialistChooser(store)
        chat = ChatService(engine, TENANTS, VerifySettings(), "here", specialists=chooser)
        await nursery.start(chat.run)
        yield chat
        nursery.cancel_scope.cancel()


@pytest.fixture
def ask(model, tmp_path):
    """The answers of a head, to jobs one after another or all at once."""

    async def run(head, jobs, model=model, at_once=False, **settings):
        answers = {}

        async def one(chat, index):
            answers[index] = await answer_of(chat, jobs[index])

        async with serving(model, tmp_path, head, **settings) as chat, trio.open_nursery() as tasks:
            for index in range(len(jobs)):
                tasks.start_soon(one, chat, index) if at_once else await one(chat, index)
        return [answers[index] for index in range(len(jobs))]

    return lambda head, *jobs, **settings: trio.run(partial(run, head, jobs, **settings))


@pytest.fixture(scope="module")
def orders(model):
    return features_of(model, ORDERS, encode=True)


@pytest.fixture(scope="module")
def head(model, orders):
    return fit_head(orders, model.tokenizer)


def outcome(answer):
    return [token.id for token in answer.tokens], answer.logprob, answer.alternatives


def test_it_picks_labels_copies_new_names_and_drafts_its_answer(head, ask):
    plain, drafted = ask(
        head, *(order("One latte for Zed please", speculation=s) for s in ("off", "on"))
    )
    assert json.loads(drafted.content) == {"item": "latte", "name": "Zed"}
    assert drafted.account.passes <= 3 < plain.account.passes


def test_the_answer_ignores_drafts_the_cache_and_its_company(head, ask):
    seeded = [SamplingParams(), *(SamplingParams(temperature=2, seed=seed) for seed in (1, 2))]
    texts = ["Something warm for Mary Jo", "Hello there. " * 30 + "A tea for Kim"]
    jobs = [order(text, sampling=sampling) for text in texts for sampling in seeded]
    alone = [replace(job, options=replace(job.options, speculation="off")) for job in jobs]
    expected = list(map(outcome, ask(head, *alone, cached_prefixes=0)))
    cached = ask(head, *jobs)
    *together, bare = ask(head, *jobs, job_for("Hello"), at_once=True)
    assert list(map(outcome, cached)) == list(map(outcome, together)) == expected
    assert cached[-1].cached_tokens == cached[-1].prompt_tokens - 1
    assert bare.specialist is None and bare.account.shared


def test_the_answer_is_the_same_after_preemption(model, head, ask, monkeypatch):
    jobs = [order(f"{name} says: {'well, ' * 25}a tea please") for name in NAMES[:3]]
    expected, verify, passes = ask(head, *jobs), RunningBatch._verify, iter(range(1000))

    def full_at_times(batch, entries):
        if len(batch.running) > 1 and next(passes) % 2:
            raise CacheFull
        return verify(batch, entries)

    monkeypatch.setattr(RunningBatch, "_verify", full_at_times)
    assert list(map(outcome, ask(head, *jobs, at_once=True))) == list(map(outcome, expected))
    assert next(passes) > 1


def test_confidence_falls_for_what_was_never_taught(head, ask):
    texts = "One tea for Eli please", "One mocha for Eli please", "When does the train leave?"
    known, unlisted, off_topic = ask(head, *map(order, texts))
    assert known.confidence > 0.9 and unlisted.confidence < 0.5 and off_topic.confidence < 0.2


def test_confidence_is_capped_by_few_examples_and_by_words_that_none_had(head, ask):
    texts = "One tea for Eli please", "Do not get a tea, the name is Eli"
    known, negated = ask(head, *map(order, texts))
    assert 0.9 < known.confidence <= 19 / 20 and negated.confidence < 0.65


def test_new_words_bring_no_doubt_where_the_examples_had_as_many(orders, head):
    def ceiling(texts):
        turns = (replace(e.conversation, turns=(t,)) for e, t in zip(orders, texts, strict=True))
        examples = [replace(e, conversation=c) for e, c in zip(orders, turns, strict=True)]
        vocabulary = fit._vocabulary(examples, head.fields)
        return vocabulary.ceiling(frozenset({"get", "not", "today"}), ["$tool=null"])

    varied = [f"get x{letter} y{letter}" for letter in "abcdefghijklmnopqr"]
    assert ceiling(varied) == pytest.approx(19 / 20) and ceiling(["get it now"] * 18) < 0.65


def test_numbers_are_taken_whole_as_the_examples_write_them(model, ask):
    def job(text, kind="number"):
        return job_for(text, "Buche.", schema=record(sum={"type": kind}), specialist="job")

    def booked(text):
        return json.dumps({"sum": float(text.replace(".", "").replace(",", "."))})

    sums = "85,61 110,32 1.635,37 22,86 7,84 1.223,20 61,61 133,05 1.099,03 8,48 47,43 19,91"
    pairs = zip(sums.split(), ["Taxi", "Papier", "Kaffee für Gäste"] * 4, strict=True)
    examples = [(job(f"{what} {amount} €"), booked(amount), ()) for amount, what in pairs]
    head = fit_head(features_of(model, examples), model.tokenizer)
    sums = "1.234,50", "12.345,67", "-45,90", "1.234.567,89", "2.500"
    *whole, cut = ask(head, *(job(f"Taxi {one} €") for one in sums), job("Taxi 7,84 €", "integer"))
    assert [json.loads(each.content) for each in whole] == [json.loads(booked(s)) for s in sums]
    assert cut.confidence <= 0.25


def test_a_choice_that_was_never_taught_must_be_named_to_win(model, ask):
    def job(text):
        return job_for(text, schema=record(to={"enum": ["north", "west"]}), specialist="job")

    examples = [(job(f"{count} apples"), '{"to": "north"}', ()) for count in range(2, 10)]
    head = fit_head(features_of(model, examples), model.tokenizer)
    answers = ask(head, *map(job, ["70 apples", "Some pears", "70 apples to the west"]))
    assert [json.loads(each.content)["to"] for each in answers] == ["north", "north", "west"]
    assert answers[1].confidence < 0.5


def test_alternatives_are_a_labels_other_values_here_and_from_a_peer(head, ask):
    [answer] = ask(head, order("One tea for Eli please"))
    [(field, others)] = usage.of([answer])["gnus"]["alternatives"].items()
    assert field == "item" and {each["value"] for each in others} == {"latte", "muffin"}
    assert 0.1 > others[0]["confidence"] >= others[1]["confidence"]
    assert from_done(to_done(answer)).alternatives == answer.alternatives


def test_a_request_can_add_a_choice_or_take_one_away(head, ask):
    added = [order(f"One {item} for Eli please", [*ITEMS, "mocha"]) for item in ("mocha", "tea")]
    answers = ask(head, *added, order("One tea for Eli please", ITEMS[1:]))
    mocha, tea, other = (json.loads(each.content) for each in answers)
    assert (mocha["item"], tea["item"]) == ("mocha", "tea") and other["item"] in ITEMS[1:]
    assert mocha["name"] == tea["name"] == other["name"] == "Eli"
    for answer in answers:
        assert answer.confidence + sum(one.confidence for one in answer.alternatives) < 1.001


def test_a_correction_wins_against_near_examples(model, orders, head, ask):
    text = "One latte for Carla please"
    corrections = features_of(
        model, [ordered(text, item, "Carla") for item in ("muffin", "tea")], True
    )
    refitted = fit_head(orders, model.tokenizer, corrections, head.variant)
    texts = text, "one latte for Carla, please!", "One muffin for Fay please"
    items = [json.loads(each.content)["item"] for each in ask(refitted, *map(order, texts))]
    assert items == ["tea", "tea", "muffin"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_STATES", 120), ("MAX_FOR_STATES", 10)])
def test_examples_past_a_memory_limit_still_teach(model, orders, ask, monkeypatch, limit, value):
    monkeypatch.setattr(fit, limit, value)
    [answer] = ask(fit_head(iter(orders), model.tokenizer), order("One muffin for Bob please"))
    assert json.loads(answer.content) == {"item": "muffin", "name": "Bob"}


def test_a_refit_to_many_examples_of_labels_reads_no_states(model, orders, monkeypatch):
    labels = [replace(each, listed=tuple(each.values)) for each in orders]
    earlier = HeadVariant(("ngrams", "mean", "last"), cues=True)
    assert fit_head(labels, model.tokenizer, (), earlier).fields.reads_states
    monkeypatch.setattr(fit, "MAX_FOR_STATES", 10)
    assert not fit_head(labels, model.tokenizer, (), earlier).fields.reads_states


def test_a_word_is_known_by_its_spelling_where_the_states_say_nothing(model, orders):
    nothing = np.zeros_like(orders[0].word_states[0])
    blank = [
        replace(each, word_states=each.word_states * 0, blocks={"mean": nothing}) for each in orders
    ]
    fields = fit_head(blank, model.tokenizer, (), HeadVariant(("mean",), cues=True)).fields
    for each in orders:
        states = dict.fromkeys(each.conversation.positions.tolist(), nothing)
        assert fields.options(each.conversation, states)["item"][0].value == each.values["item"]


def test_on_an_adapter_a_sure_proposal_outweighs_a_sure_token_model(model, head, ask):
    wrong = features_of(model, [ordered("One tea for Ann please", "muffin", "Ann")] * 3)
    tokens = fit_head(wrong, model.tokenizer).tokens
    bias = tokens.weights.bias + 60 * (np.arange(len(tokens.weights.bias)) < len(tokens.common))
    stubborn = replace(head, tokens=replace(tokens, weights=replace(tokens.weights, bias=bias)))
    answers = [
        ask(each, order("One latte for Ann please")) for each in (stubborn, stubborn.on_adapter())
    ]
    assert [json.loads(answer.content)["item"] for [answer] in answers] == ["muffin", "latte"]


def test_a_sentence_vector_is_dropped_if_it_says_nothing(model, orders):
    def with_vectors(vectors):
        conversations = (
            replace(e.conversation, sentence=v) for e, v in zip(orders, vectors, strict=True)
        )
        changed = [replace(e, conversation=c) for e, c in zip(orders, conversations, strict=True)]
        return fit_head(changed, model.tokenizer)

    noise = np.random.default_rng(0).normal(size=(len(orders), 384)).astype(np.float32) / 20
    telling = [noise[ITEMS.index(json.loads(each.content)["item"])] for each in orders]
    assert with_vectors(telling).needs_encoder and not with_vectors(noise).needs_encoder


def test_it_learns_calls_from_a_conversation_and_can_call_an_added_tool(model, ask):
    tools = (
        Tool("heat", "Set the heating", record(degrees={"type": "integer"})),
        Tool(
            "light", "Switch lamps on", record(rooms={"type": "array", "items": {"type": "string"}})
        ),
    )

    def job(text, tools=tools):
        turns = Message("user", "Hello"), Message("assistant", "Yes?"), Message("user", text)
        asked = job_for("", tools=tools, tool_choice="required", specialist="job", max_tokens=48)
        return replace(asked, messages=turns, parallel_tool_calls=False)

    def called(text, name, **arguments):
        return job(text), "", [ToolCall("", name, json.dumps(arguments))]

    examples = [called(f"Warm it to {n} degrees", "heat", degrees=n) for n in range(15, 21)]
    rooms = "hall", "attic", "cellar", "garden", "garage", "office"
    examples += [called(f"Lamps on in the {room}", "light", rooms=[room]) for room in rooms]
    weather = Tool("weather", "Tell the weather in a city", record(city={"type": "string"}))
    asked = job("Warm it to 23 degrees"), job("Lamps on in the kitchen")
    added = job("What is the weather in Paris?", (*tools, weather))
    answers = ask(fit_head(features_of(model, examples), model.tokenizer), *asked, added)
    heat, light, other = (each.calls[0] for each in answers)
    assert (heat.name, heat.parsed_arguments()) == ("heat", {"degrees": 23})
    assert (light.name, light.parsed_arguments()) == ("light", {"rooms": ["kitchen"]})
    assert other.name == "weather"


def test_it_learns_plain_labels_in_a_script_without_spaces(model, ask):
    def job(text):
        return job_for(text, "分类", specialist="job")

    lines = {"退款": ["我要退钱", "请把钱退给我", "怎么退钱", "钱能退吗", "想退钱了"]}
    lines["物流"] = ["快递到哪了", "快递还没到", "查一下快递", "快递太慢", "我的快递呢"]
    examples = [(job(text), label, ()) for label, texts in lines.items() for text in texts]
    head = fit_head(features_of(model, examples), model.tokenizer)
    refund, parcel = ask(head, job("我要退钱啊"), job("快递还没到吗"))
    assert (refund.content, parcel.content) == ("退款", "物流") and not head.needs_encoder
    assert [(each.field, each.value) for each in refund.alternatives] == [("$text", '"物流"')]


def test_it_works_on_top_of_an_adapter_or_only_rates_it(model, tmp_path, ask):
    adapter = random_specialist(tmp_path, model, gain=0.5)
    head = fit_head(features_of(model, ORDERS, adapter=adapter), model.tokenizer)
    jobs = order("One latte for Ann please"), order("When does the train leave?")
    weights = read_specialist(adapter)[1]
    steered, _ = ask(head, *jobs, weights=weights)
    known, off_topic = ask(head.advisory(), *jobs, weights=weights)
    assert json.loads(steered.content) == {"item": "latte", "name": "Ann"}
    assert known.logprob < steered.logprob and off_topic.confidence <= 0.02


def test_a_recurrent_model_gives_no_states_and_still_learns(model, tmp_path, ask):
    shape = replace(tiny.HYBRIDS[0], vocab=model.runtime.vocab_size, width=64, heads=1, kv_heads=1)
    path = tiny.write_model(tmp_path / "model.gguf", shape)
    with closing(open_context(path, ModelSettings(threads=1))) as runtime:
        hybrid = replace(model, runtime=runtime, path=path)
        head = fit_head(features_of(hybrid, ORDERS), model.tokenizer)
        [answer] = ask(head, order("One muffin for Ann please"), model=hybrid)
    assert json.loads(answer.content)["item"] == "muffin"


def test_labels_from_the_text_alone_take_one_pass_over_a_short_prompt(model, ask):
    taught = TaughtJob("Say what is ordered. " * 10, record(item={"enum": ITEMS}))

    def job(text, items=ITEMS):
        return job_for(
            text, taught.instructions, schema=record(item={"enum": items}), specialist="job"
        )

    pairs = product(WORDINGS, ITEMS)
    examples = [
        (job(text.format(item, "me")), json.dumps({"item": item}), ()) for text, item in pairs
    ]
    head = fit_head(features_of(model, examples), model.tokenizer, (), HeadVariant(("ngrams",)))
    added = job("One mocha please", [*ITEMS, "mocha"])
    muffin, mocha = ask(head, job("One muffin for me"), added, job=taught)
    assert [json.loads(each.content)["item"] for each in (muffin, mocha)] == ["muffin", "mocha"]
    assert muffin.account.passes == 1 and muffin.prompt_tokens < mocha.prompt_tokens / 2
