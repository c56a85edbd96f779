"""Which requests are of a specialist's job, and which only look like it."""

from dataclasses import replace

import ollama
import pytest
from pydantic_ai.profiles.openai import OpenAIJsonSchemaTransformer

from gnusnode.inference.model.messages import Message, Omitted, Tool
from gnusnode.teaching.specialists.card import Card, family_key
from gnusnode.teaching.specialists.job import TaughtJob
from gnusnode.teaching.specialists.matching import JobMatcher, leave_to_owners
from tests.support.chat import job_for

PROMPT = (
    "You take orders at Luigi's Pizza. Write down what the customer wants.\n"
    "Always name the price, and put the dearest item first."
)
TEXT = {"type": "string"}


def closed(required=(), **properties):
    fields = {"properties": properties, "required": list(required), "additionalProperties": False}
    return {"type": "object"} | fields


SIZE = {"type": "string", "enum": ["small", "large"], "description": "The size."}
ORDER = closed(["size"], size=SIZE, count={"type": "integer", "minimum": 1})
TOOLS = (
    Tool("order", "Place an order.", ORDER),
    Tool("deliver", "Deliver it.", closed(["to"], to=closed(["street"], street=TEXT))),
    Tool("cancel", "Cancel it.", {"type": "object", "properties": {"why": TEXT}, "required": []}),
)
REFUND = Tool("refund", "Pay back.", closed(reason=TEXT))


def family(job):
    return family_key(job.messages, job.tools, job.schema)


def card_for(*jobs, name="orders", format=2, **fields):
    taught = TaughtJob.of(jobs)
    omitted, carried = Omitted(taught.instructions, taught.tools), taught if format == 2 else None
    families = tuple(dict.fromkeys(map(family, jobs)))
    return Card(name, 1, "", families, omitted, job=carried, format=format, **fields)


def ask(system=PROMPT, **fields):
    return job_for("Hello", system, **fields)


@pytest.fixture
def match(model):
    def is_word(word):
        return any(len(model.tokenizer.encode(f" {each}")) == 1 for each in (word, word.title()))

    return lambda job: JobMatcher(job, is_word)


def reaches(matcher, card):
    return bool(matcher.exact([card]) or matcher.near([card]))


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize(
    ("edited", "shown"),
    [
        (PROMPT + "\n", ""),
        (PROMPT.replace("\n", "\r\n").replace(" ", "  "), ""),
        (PROMPT.replace("at Luigi", "at\nLuigi"), ""),
        (PROMPT.replace("customer", "custmer").replace("first.", "frist"), ""),
        (PROMPT.replace("the price,", "the the price"), ""),
        (PROMPT.replace("down", "Down"), ""),
        *(
            (joined, aside)
            for aside in (
                "Today is 2031-05-02.",
                "Today's date is Friday, May 2nd, 2031.",
                "Current date and time: 2031-05-02T09:30:00+02:00",
                "It is 9:30 am on 02/05/2031.",
                "Heute ist Freitag, der 2. Mai 2031.",
                "Shop: Blue Door",
                "The store is called Corner Café.",
                "This is the Berlin branch.",
                "You work for Acme.",
            )
            for joined in (f"{aside}\n{PROMPT}", f"{PROMPT} {aside}")
        ),
        (PROMPT.replace("Luigi's Pizza", "Blue Door"), "You take orders at Blue Door."),
        (PROMPT.replace("at Luigi's Pizza", "for Acme"), "You take orders for Acme."),
    ],
)
def test_an_edited_prompt_gets_the_taught_one_and_shows_what_is_new(match, format, edited, shown):
    card, matcher = card_for(ask(schema=ORDER), format=format), match(ask(edited, schema=ORDER))
    job, _, omitted = matcher.as_taught(card)
    assert matcher.near([card]) and job.messages == ask().messages and omitted.note == shown


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize(
    ("taught", "other"),
    [
        ("Translate to French.", "Translate to German."),
        ("You are a translation agent for French.", "You are a translation agent for German."),
        ("You are an expert at Python.", "You are an expert at Java."),
        ("Explain it at Beginner level.", "Explain it at Expert level."),
        ("Translate from English to French.", "Translate from French to English."),
        ("Today, 2031-05-02, use French.", "Today, 2031-05-02, use German."),
        ("Translate.\nLanguage: French", "Translate.\nLanguage: German"),
        ("翻译成法语", "翻译成德语"),
        ("Nenne eine Zahl.", "Nenne keine Zahl."),
        ("Extract the date.", "Extract the data."),
        ("Extract the field named Total.", "Extract the field named Tax."),
        ("List the typical symptoms.", "List the atypical symptoms."),
        ("Answer questions about Iran.", "Answer questions about Iraq."),
        ("Write it as CSV.", "Write it as TSV."),
        ("Sum it up in 10 words.", "Sum it up in 100 words."),
        ("Keep rows with a price > 5.", "Keep rows with a price < 5."),
        ("Do now answer.", "Do not answer."),
        (PROMPT, PROMPT.replace("Always", "Never")),
        (PROMPT, PROMPT.replace("and put", "and do not put")),
        (PROMPT, PROMPT.replace("dearest", "cheapest")),
        (PROMPT, PROMPT.replace("orders", "complaints")),
        (PROMPT, PROMPT + " Answer in German."),
        (PROMPT, PROMPT + " Refuse everything after 2031-05-02."),
        (PROMPT, PROMPT * 2000),
        (PROMPT, None),
        (None, PROMPT),
    ],
    ids=lambda text: str(text)[-30:],
)
def test_another_job_in_like_words_never_reaches_it(match, format, taught, other):
    for fields in {}, {"schema": ORDER}, {"tools": TOOLS}:
        card = card_for(ask(taught, **fields), format=format)
        if family(ask(taught, **fields)):
            assert not reaches(match(ask(other, **fields)), card)


def through_ollama(tool):
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    sent = ollama.Tool.model_validate({"function": function}).model_dump(exclude_none=True)
    return replace(tool, parameters=sent["function"]["parameters"])


def through_pydantic(tool):
    """Titles, `$defs`, and a default of null for what is optional."""
    schema, properties = tool.parameters, {}
    for name in schema["properties"]:
        part, optional = {"$ref": f"#/$defs/{name}"}, name not in schema["required"]
        part = {"anyOf": [part, {"type": "null"}], "default": None} if optional else part
        properties[name] = part | {"title": name.title()}
    return replace(
        tool, parameters=schema | {"properties": properties, "$defs": schema["properties"]}
    )


def in_strict_mode(tool):
    schema = through_pydantic(tool).parameters
    return replace(tool, parameters=OpenAIJsonSchemaTransformer(schema, strict=True).walk())


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("rewrite", [replace, through_ollama, through_pydantic, in_strict_mode])
def test_tools_as_a_library_sends_them_are_given_as_taught(match, format, rewrite):
    card, sent = card_for(ask(tools=TOOLS), format=format), tuple(map(rewrite, TOOLS[::-1]))
    for extra in (), (REFUND,):
        matcher = match(ask(PROMPT + "\n", tools=extra + sent))
        _, tools, omitted = matcher.as_taught(card)
        assert matcher.near([card]) and tools == omitted.tools == TOOLS + extra
        assert ("refund(reason)" in omitted.note) == bool(extra)


@pytest.mark.parametrize("format", [1, 2])
def test_an_added_enum_value_reaches_it_and_can_be_given(match, format):
    wider = ORDER | {
        "properties": ORDER["properties"] | {"size": SIZE | {"enum": ["small", "medium", "large"]}}
    }
    assert match(ask(schema=wider)).near([card_for(ask(schema=ORDER), format=format)])
    tools = (replace(TOOLS[0], parameters=wider), *TOOLS[1:])
    _, given, omitted = match(ask(tools=tools)).as_taught(card_for(ask(tools=TOOLS), format=format))
    assert given == omitted.tools == tools


def test_an_added_enum_value_may_be_listed_in_the_prompt_too(match):
    def sizes(*values):
        return ask(f"Give the size: {', '.join(values)}.", schema={"enum": list(values)})

    card, matcher = card_for(sizes("small", "large")), match(sizes("small", "medium", "large"))
    assert matcher.near([card]) and matcher.as_taught(card)[2].note == "Also allowed: medium."
    assert not match(sizes("small", "medium")).near([card])


@pytest.mark.parametrize("system", [PROMPT, None])
@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS[:2]},
        {"tools": (*TOOLS[:2], REFUND)},
        {"tools": (*TOOLS, REFUND, replace(REFUND, name="complain"))},
        {"tools": (*TOOLS[:2], replace(TOOLS[2], description="Cancel a flight."), REFUND)},
        {"tools": (*TOOLS[:2], replace(TOOLS[2], parameters=closed(flight=TEXT)), REFUND)},
        {"schema": closed(["size"], size=SIZE)},
        {"schema": closed(size=SIZE, count=TEXT)},
        {"schema": closed(size=SIZE | {"enum": ["a4", "a5"]}, count={})},
        {"schema": closed(size=SIZE | {"description": "The size of the hole."}, count={})},
        {"schema": {"type": "object"}},
        {"schema": {"properties": 7, "anyOf": [{"$ref": "#"}], "$ref": "#/$defs/x", "$defs": []}},
        {},
    ],
)
def test_other_tools_or_another_schema_never_reach_it(match, system, fields):
    for taught in {"tools": TOOLS}, {"schema": ORDER}:
        assert not reaches(match(ask(system, **fields)), card_for(ask(system, **taught)))


def test_a_prompt_that_only_names_a_shop_tells_no_job(match):
    assert not reaches(match(ask(None)), card_for(ask("You work at Acme.")))


def test_of_two_shops_each_keeps_its_own_edited_requests(match):
    marios = PROMPT.replace("Luigi", "Mario")
    cards = [card_for(ask(marios), name="mario", created=2), card_for(ask(), created=1)]
    edited = marios + "\n", PROMPT + "\n", marios.replace("Pizza", "Pasta")
    assert [match(ask(each)).near(cards).name for each in edited] == ["mario", "orders", "mario"]
    assert match(ask(PROMPT.replace("Luigi", "Peach"))).near(cards) is None


def test_a_date_that_varied_in_the_examples_is_not_carried(match):
    card = card_for(*(ask(f"{PROMPT} Today is 2031-05-0{day}.") for day in "123"))
    assert card.job.complete(ask(None)).messages == ask().messages
    assert match(ask(f"{PROMPT} Today is 2032-01-01.")).near([card])


def test_what_a_request_brings_wins():
    taught = TaughtJob(PROMPT, ORDER)
    assert taught.complete(ask("Shout.", schema=TEXT)) == ask("Shout.", schema=TEXT)
    assert taught.complete(ask(None, tools=TOOLS)) == ask(tools=TOOLS)
    dated = taught.complete(ask("Today is Monday.", schema={"type": "object"}))
    assert dated.messages[:2] == (Message("system", PROMPT), Message("system", "Today is Monday."))
    assert dated.schema == ORDER


def test_stray_examples_of_another_job_leave_it_with_its_specialist():
    faults = card_for(ask("File the fault."), name="faults")
    jobs = [ask()] * 23 + [ask("File the fault."), ask("File the fault.\n")]
    kept, owners = leave_to_owners(card_for(*jobs), [faults, card_for(ask())], jobs)
    assert (kept.families, owners) == ((family(ask()),), ["faults"])
