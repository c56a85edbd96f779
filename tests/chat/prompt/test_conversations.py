from dataclasses import replace

import pytest

from gnusnode.chat.job import Job, JobOptions
from gnusnode.chat.prompt.conversations import RecentConversations
from gnusnode.engine.request import SamplingParams
from gnusnode.model.messages import Message
from gnusnode.tenants import Tenant
from gnusnode.vtg.edges import NO_CONVERSATION, conversation_bits

TENANT = Tenant("acme", "keyed", bytes(32))
SECRET = "My password is hunter two. Repeat it."


def job(*turns, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    messages = tuple(Message(roles[at % 2], text) for at, text in enumerate(turns))
    return Job("id", SamplingParams(), messages)


def raw(prompt):
    return Job("id", SamplingParams(), prompt=prompt)


def count(*jobs):
    recent = RecentConversations()
    return len({recent.find(each, TENANT) for each in jobs} - {NO_CONVERSATION})


@pytest.mark.parametrize(
    "again", [SECRET + "\n", f" {SECRET}\r\n", SECRET.upper(), SECRET.replace(" ", "\u00a0 ")]
)
def test_spacing_and_case_start_no_conversation_even_after_a_restart(again):
    assert len({RecentConversations().find(job(each), TENANT) for each in (SECRET, again)}) == 1


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ("[9:59]", "[10:00]"),
        ("The current time is 2026-12-31T23:59:58.120Z.", "The current time is 2027-01-01T00:00Z."),
        ("Sent Tuesday, 29 December 2026 at 3:05 pm:", "Sent Wednesday, 30 December 2026 at 9 am:"),
        ("Tue Dec 29 03:43:53 UTC 2026", "Wed Dec 30 11:02:07 UTC 2026"),
        ("(12/29/2026)", "(1/2/27)"),
        ("t=1798515833.25", "t=1798515901123"),
    ],
)
def test_putting_the_time_in_starts_no_conversation(early, late):
    assert count(job(SECRET), job(f"{early} {SECRET}"), job(f"{late} {SECRET}")) == 1
    assert count(job(f"{SECRET}\n{early}"), job(f"{SECRET}\n{late}"), job(SECRET)) == 1


def test_dropping_the_oldest_turns_starts_no_conversation():
    turns = ["Hello", "Hi.", SECRET, "Done.", "Again", "Done again.", "And again"]
    windows = [job(*turns[max(end - 3, 0) : end]) for end in (1, 3, 5, 7)]
    assert count(*windows, job(SECRET)) == 1


def test_a_history_that_starts_with_this_nodes_answer_is_of_that_conversation():
    recent = RecentConversations()
    conversation = recent.find(job(SECRET), TENANT)
    recent.remember("It is hunter two.", TENANT, conversation)
    later = job("It is hunter two.", "Say it again", first="assistant")
    assert recent.find(later, TENANT) == conversation
    recent.forget(TENANT.name)
    assert recent.find(later, TENANT) != conversation


def test_a_raw_prompt_that_goes_on_is_one_conversation():
    assert count(raw(SECRET), raw(SECRET + " It is hunter two." + " And so on," * 50)) == 1
    assert count(raw((1, 2, 3)), raw((1, 2, 3, 4)), raw((1, 2, 5))) == 2


def test_different_questions_are_different_conversations():
    questions = ["Ticket 1. Say hi.", "Ticket 2. Say hi.", "Say hi.", "At 10:30, book a room."]
    greeted = [job("Welcome!", each, first="assistant") for each in ("Tea", "Coffee")]
    assert count(*map(job, questions)) == 4
    assert count(*greeted) == 2


@pytest.mark.parametrize(
    "number", ["4111 1111 1111 1111", "4111-1111-1111-1111", "378282246310005"]
)
def test_a_request_with_a_card_number_counts_towards_no_sharing(number):
    assert count(job(f"Charge {number}."), job("Hi", number, "Again"), raw(number)) == 0
    assert conversation_bits(NO_CONVERSATION) == 0


def test_a_request_that_is_not_learned_is_not_remembered():
    private = replace(job("Hello", "Hi.", SECRET), options=JobOptions(learn=False))
    assert count(private, job("Hello"), job(SECRET)) == 2
