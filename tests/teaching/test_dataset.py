"""From examples to the tokens that the engine would produce, with the real tokenizer."""

import pytest

from gnusnode.base.errors import BadRequest
from gnusnode.inference.api.openai.to_jobs import RequestDefaults
from gnusnode.inference.model.progress import unreported
from gnusnode.node.config import Config
from gnusnode.teaching.dataset import SequenceEncoder, families_of, make_dataset, split_turns
from gnusnode.teaching.examples.example import ExampleError
from gnusnode.teaching.examples.files import parse_example
from tests.support.examples import calling, chat, example, json_format, saying, tool
from tests.support.vocabularies import spelt

DEFAULTS = RequestDefaults("default", Config().api, Config().model)
RULES = "You run the lights of a large house."
TOOLS = [tool("dim", room={"type": "string"}, level={"type": "integer"})]
COLOUR = json_format(colour={"enum": ["red", "green"]})


def dataset(model, *examples):
    return make_dataset(examples, [], model, DEFAULTS, unreported)


def families(*examples):
    return families_of([each.job(DEFAULTS) for each in examples])


def texts(model, sequence):
    return spelt(model.tokenizer, sequence.prompt), spelt(model.tokenizer, sequence.answer)


def test_what_every_example_says_is_left_out_of_the_prompt(model):
    call = example("Dim it.", calling(dim={"level": 3, "room": "Küche"}), system=RULES, tools=TOOLS)
    reply = example("Sing.", saying("I cannot."), system=RULES, tools=TOOLS)
    made = dataset(model, call, reply)
    (prompt, called), (_, replied) = (texts(model, each) for each in made.sequences)
    assert "Dim it." in prompt and "lights" not in prompt and "level" not in prompt
    assert '{"room": "Küche", "level": 3}' in called  # in the schema's order
    assert replied.endswith("I cannot.<|im_end|>")
    assert families(call, reply) == (families(call)[0], [])


def test_instructions_that_differ_stay_in_the_prompt(model):
    both = [example("Hi", saying("Ho"), system=text) for text in (RULES, "Rhyme.")]
    assert RULES in texts(model, dataset(model, *both).sequences[0])[0]
    assert len(families(*both)[0]) == 2


def test_only_tokens_that_the_grammar_leaves_free_are_taught(model):
    made = dataset(model, example("Grass", saying({"colour": "green"}), response_format=COLOUR))
    [sequence] = made.sequences
    chosen = spelt(model.tokenizer, [choice.token for choice in sequence.choices])
    assert "green" in chosen and "colour" not in chosen
    tokens = sequence.prompt + sequence.answer
    assert all(tokens[choice.position + 1] == choice.token for choice in sequence.choices)


@pytest.mark.parametrize(
    ("question", "answer", "cause"),
    [
        ("Sky", {"colour": "blue"}, "departs from the request's schema"),
        ("Sky", "Blue.", "not the JSON"),
        ("sky " * 2100, {"colour": "red"}, "tokens"),
    ],
    ids=["value", "prose", "length"],
)
def test_an_example_that_the_node_could_not_answer_so_is_named(model, question, answer, cause):
    good = example("Grass", saying({"colour": "green"}), response_format=COLOUR)
    bad = example(question, saying(answer), response_format=COLOUR)
    made = dataset(model, good, bad)
    assert len(made.sequences) == 1
    with pytest.raises(BadRequest, match=cause):
        SequenceEncoder(model, made.omitted).encode(bad.job(DEFAULTS), bad.content, ())


@pytest.mark.parametrize("fields", [{}, {"response_format": {"type": "json_object"}}])
def test_a_job_that_the_node_cannot_recognise_is_said_to_need_its_name(fields):
    found, notes = families(example("Hi", saying({"a": 1}), **fields))
    assert not found and "`model` names it" in notes[0]


def test_each_turn_of_a_conversation_is_taught_and_all_fall_on_one_side(model):
    def conversation(n):
        call = calling(dim={"room": f"room {n}"})
        call["tool_calls"][0]["id"] = "1"
        line = chat(f"Dim room {n}.", RULES, tools=TOOLS)
        line["messages"] += [call, {"role": "tool", "tool_call_id": "1", "content": "ok"}]
        line["messages"] += [saying("Done.")]
        return parse_example(line, where=f"line {n}")

    training, held_back = split_turns([conversation(n) for n in range(8)])
    assert len(training) + len(held_back) == 16
    assert not {each.where for each in training} & {each.where for each in held_back}
    call, reply = (texts(model, each) for each in dataset(model, *training[:2]).sequences)
    assert "dim" in call[1] and "ok" in reply[0] and "Done." in reply[1]


def test_an_opening_that_all_examples_share_is_taught_once_and_never_tested():
    opening = [*chat("Extract the order.")["messages"], saying("Ready.")]
    lines = [[*opening, *chat(f"{n} rolls")["messages"], saying(str(n))] for n in range(30)]
    training, held_back = split_turns([parse_example({"messages": each}) for each in lines])
    assert [each.content for each in training].count("Ready.") == 1
    assert len(training) + len(held_back) == 31


def test_too_few_examples_to_hold_any_back_are_refused():
    with pytest.raises(ExampleError, match="Too few"):
        split_turns([example("Hi", saying("Ho"))] * 30)
