from dataclasses import replace

from gnusnode.drafters.heads.recent_answers import RecentAnswers, RecordedAnswer
from gnusnode.vtg.types import GraphScope, VerifiedAnswer


def lesson(mark, tenant="default", role="code"):
    return VerifiedAnswer(
        GraphScope(tenant, "f", role), "c", (mark, 1, 2, 3, 4), 1, frozenset({2}), True, 1.0
    )


def marks(journal, *where):
    return [int(transcript.tokens[0]) for transcript in journal.recent(*where)]


def test_it_keeps_the_newest_answers_that_fit_and_one_for_each_prompt():
    journal = RecentAnswers(max_tokens=15)
    for mark in (1, 2, 3, 4, 3, 3):
        journal.keep(lesson(mark))
    assert marks(journal, "default") == [3, 4, 2]


def test_it_keeps_nothing_when_it_has_no_room_nor_an_answer_that_failed_a_verifier():
    closed, journal = RecentAnswers(0), RecentAnswers(100)
    closed.keep(lesson(1))
    journal.keep(replace(lesson(1), shareable=False))
    assert closed.recent("default") == journal.recent("default") == []


def test_tenants_and_roles_stay_apart():
    journal = RecentAnswers(100)
    for each in lesson(1), lesson(2, "other"), lesson(3, role="formatter"):
        journal.keep(each)
    assert (marks(journal, "default", "code"), marks(journal, "other")) == ([1], [2])
    journal.forget("default")
    assert (marks(journal, "default"), marks(journal, "other")) == ([], [2])


def test_forced_tokens_are_no_choices_before_or_after_json():
    transcript = RecordedAnswer.from_json(RecordedAnswer.of(lesson(9)).to_json())
    assert (transcript.free.tolist(), transcript.topic) == ([1, 3, 4], lesson(9).topic)
