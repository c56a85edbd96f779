import math

from gnusnode.teaching.examples.asking import ChatReply
from gnusnode.teaching.examples.evaluation import Evaluation, Result
from gnusnode.teaching.scoring import is_better
from gnusnode.teaching.teach import _adapter_wins
from tests.support.examples import example, saying


def report(*answers):
    asked = example("Where is the lift?", saying("The lift is behind the stairs"))
    replies = map(saying, answers)
    return Evaluation(tuple(Result.of(asked, ChatReply(each)) for each in replies))


def test_more_right_answers_are_better_and_wording_only_breaks_a_tie():
    right, close, far = "The lift is behind the stairs.", "It is behind the stairs.", "Ask Bob."
    assert is_better(report(right, far), report(close, close))
    assert is_better(report(right, close), report(right, far))
    assert not is_better(report(right, close), report(right, close))


def scored(right, chance=1.0):
    asked = example("Which?", saying('{"n": 1}'), response_format={"type": "json_object"})
    answers = ['{"n": 1}'] * right + ['{"n": 2}'] * (3 - right)
    replies = (ChatReply(saying(each), logprob=math.log(chance)) for each in answers)
    return Evaluation(tuple(Result.of(asked, reply) for reply in replies))


def test_a_lead_within_the_margin_is_a_tie():
    assert is_better(scored(2), scored(1))
    assert not is_better(scored(2), scored(1), margin=1)
    assert is_better(scored(3), scored(1), margin=1)


def test_an_adapter_wins_a_tie_by_being_rightly_surer_but_not_among_labels():
    assert _adapter_wins(scored(3, 0.99), scored(3, 0.8), copies=True)
    assert not _adapter_wins(scored(2, 0.99), scored(2, 0.8), copies=True)
    assert not _adapter_wins(scored(2, 0.7), scored(3, 0.1), copies=True)
    assert not _adapter_wins(scored(3, 0.99), scored(2, 0.8), copies=False)
