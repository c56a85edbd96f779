import random

import pytest

from gnusnode.teaching.examples.files import parse_example
from gnusnode.teaching.examples.split import split
from tests.support.examples import example, saying


def numbered(count, word="request"):
    return [example(f"{word} {number}", "yes") for number in range(count)]


def conversation(*questions):
    turns = [[{"role": "user", "content": text}, saying("yes")] for text in questions]
    return parse_example({"messages": [message for turn in turns for message in turn]})


@pytest.mark.parametrize(
    ("count", "low", "high"),
    [(1, 0, 0), (3, 1, 1), (20, 4, 10), (1000, 75, 125), (20_000, 450, 500)],
)
def test_about_a_tenth_is_held_back_within_bounds(count, low, high):
    training, held = split(numbered(count))
    assert low <= len(held) <= high
    assert len(training) + len(held) == count


@pytest.mark.parametrize("seed", range(8))
def test_what_was_trained_on_is_never_held_back_as_the_file_grows(seed):
    every, trained = numbered(400, f"seed {seed}"), set()
    for count in 16, 17, 20, 30, 60, 100, 150, 200, 400:
        training, held = split(random.Random(seed).sample(every[:count], count))
        assert held
        assert not trained & {each.question for each in held}
        trained |= {each.question for each in training}


def test_repeats_and_turns_of_a_conversation_stay_on_one_side():
    groups = [
        [
            example(f"Where is parcel {n}?", "yes"),
            example(f" where is  PARCEL {n}", "no", system=f"It is {n} o'clock."),
            conversation(f"Where is parcel {n}?", "And then?"),
        ]
        for n in range(60)
    ]
    _, held = split([each for group in groups for each in group])
    assert {sum(each in held for each in group) for group in groups} == {0, 3}


def test_a_shared_greeting_does_not_make_all_conversations_one():
    greeting = conversation("Hello")
    training, held = split([greeting, *(conversation("Hello", f"Parcel {n}") for n in range(50))])
    assert 4 <= len(held) <= 20
    assert greeting in training


def test_worked_examples_in_every_prompt_do_not_make_all_conversations_one():
    _, held = split([conversation("One", "Two", f"Parcel {n}") for n in range(50)])
    assert 4 <= len(held) <= 20


def test_requests_may_differ_only_in_their_instructions():
    _, held = split([example("Go", "yes", system=f"Text {n}") for n in range(50)])
    assert 4 <= len(held) <= 20


def test_the_held_back_set_is_that_of_release_0_2_0():
    """The places are what that release's code computed."""
    wordings = ["The parcel {}?", ".{} mm", '"Straße {}"', "¡Sí, {}!", "正常{}。"]
    wordings += ["cafe\u0301  {}'", "it\u2019s \u2212{}", "İ {}!"]
    texts = [wording.format(number) for number in range(25) for wording in wordings]

    def held_back(examples):
        return " ".join(str(examples.index(each)) for each in split(examples)[1])

    assert held_back([example(text, "yes") for text in texts]) == (
        "39 43 58 60 61 67 70 72 73 75 88 104 117 130 139 143 163 170 176 196 197"
    )
    assert held_back([example("Go", "yes", system=text) for text in texts]) == (
        "6 8 14 26 57 58 76 79 80 86 93 98 102 121 125 140 145 150 165 168 174 195"
    )
