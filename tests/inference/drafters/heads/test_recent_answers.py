from dataclasses import replace

from gnusnode.inference.drafters.heads.recent_answers import RecentAnswers, RecordedAnswer
from gnusnode.inference.vtg.types import GraphScope, VerifiedAnswer


def verified(mark, tenant="default", role="code"):
    return VerifiedAnswer(
        GraphScope(tenant, "f", role), "c", (mark, 1, 2, 3, 4), 1, frozenset({2}), True, 1.0
    )


def marks(recent_answers, *where):
    return [int(recorded.tokens[0]) for recorded in recent_answers.recent(*where)]


def test_it_keeps_the_newest_answers_that_fit_and_one_for_each_prompt():
    recent_answers = RecentAnswers(max_tokens=15)
    for mark in (1, 2, 3, 4, 3, 3):
        recent_answers.keep(verified(mark))
    assert marks(recent_answers, "default") == [3, 4, 2]


def test_it_keeps_nothing_when_it_has_no_room_nor_an_answer_that_failed_a_verifier():
    closed, recent_answers = RecentAnswers(0), RecentAnswers(100)
    closed.keep(verified(1))
    recent_answers.keep(replace(verified(1), shareable=False))
    assert closed.recent("default") == recent_answers.recent("default") == []


def test_tenants_and_roles_stay_apart():
    recent_answers = RecentAnswers(100)
    for each in verified(1), verified(2, "other"), verified(3, role="formatter"):
        recent_answers.keep(each)
    assert (marks(recent_answers, "default", "code"), marks(recent_answers, "other")) == ([1], [2])
    recent_answers.forget("default")
    assert (marks(recent_answers, "default"), marks(recent_answers, "other")) == ([], [2])


def test_forced_tokens_are_no_choices_before_or_after_json():
    recorded = RecordedAnswer.from_json(RecordedAnswer.of(verified(9)).to_json())
    assert (recorded.free.tolist(), recorded.topic) == ([1, 3, 4], verified(9).topic)
