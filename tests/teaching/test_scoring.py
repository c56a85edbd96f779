from gnusnode.teaching.examples.asking import ChatReply
from gnusnode.teaching.examples.evaluation import Evaluation, Result
from gnusnode.teaching.scoring import is_better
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


def test_a_lead_within_the_margin_is_a_tie():
    def scored(right):
        asked = example("Which?", saying('{"n": 1}'), response_format={"type": "json_object"})
        answers = ['{"n": 1}'] * right + ['{"n": 2}'] * (3 - right)
        return Evaluation(tuple(Result.of(asked, ChatReply(saying(each))) for each in answers))

    assert is_better(scored(2), scored(1))
    assert not is_better(scored(2), scored(1), margin=1)
    assert is_better(scored(3), scored(1), margin=1)
