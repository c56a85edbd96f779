"""Each kind of candidate, shown by a draft that is right with its anchor and wrong without."""

from dataclasses import replace
from random import Random

import pytest

from gnusnode.inference.chat.job import Job
from gnusnode.inference.chat.prompt.scope import anchors_for, conversation_of
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.messages import Message, Tool, ToolCall
from gnusnode.inference.vtg.types import Anchor, EdgeKind
from tests.support.graphs import (
    TENANTS,
    TOPIC,
    draft,
    graph_in,
    noise,
    published_by,
    receive,
    verified,
)

OPENING = (50, 51, 52, 53, 54, 55)


def job(question, *later, **fields):
    return Job("id", SamplingParams(), (Message("user", question), *later), **fields)


def with_schema(key):
    schema = {"type": "object", "required": [key]}
    return lambda text: anchors_for(job(text, schema=schema), "formatter")


def with_tool(name):
    return lambda text: anchors_for(job(text, tools=(Tool(name, "", {}),)), "tool_support")


def after_tool(name):
    def anchors(result):
        call = Message("assistant", "", (ToolCall(result[:9], name, "{}"),))
        reply = Message("tool", result, tool_call_id=result[:9])
        return anchors_for(job("Go.", call, reply, tools=(Tool("any", "", {}),)), "tool_support")

    return anchors


def editing(instruction):
    return lambda code: anchors_for(job(f"{instruction}\n```python\n{code}\n```"), "code")


def synthesizing(instruction):
    return lambda sources: anchors_for(job(f"{instruction}:\n{sources}"), "synthesizer")


def retrying(failure_kind):
    return lambda _: (Anchor(EdgeKind.VERIFIER_CORRECTION, failure_kind),)


CASES = {
    "schema_segment": (with_schema("name"), with_schema("price")),
    "tool_call_fragment": (with_tool("search"), with_tool("book")),
    "workflow_transition": (after_tool("find_order"), after_tool("refund")),
    "code_patch_block": (editing("Add type hints."), editing("Add logging.")),
    "synthesis_move": (synthesizing("Reconcile these"), synthesizing("Summarise these")),
    "verifier_correction": (retrying("no such column"), retrying("invalid syntax")),
}


def request(anchors, random):
    """Each has its own system prompt, and so its own family, and a long text of its own."""
    prompt = noise(random, 300)
    return prompt, replace(TOPIC, family=str(random.random()), anchors=anchors(str(prompt)))


@pytest.mark.parametrize("kind", CASES)
def test_a_draft_needs_its_kind_here_and_on_a_peer(tmp_path, kind):
    graph, peer, random = graph_in(tmp_path), graph_in(tmp_path / "peer"), Random(1)
    rare, usual = CASES[kind]
    for number, (anchors, ending) in enumerate([(rare, 1)] * 4 + [(usual, 2)] * 9):
        prompt, topic = request(anchors, random)
        graph.learn(verified((*OPENING, ending), number, prompt, topic))
    receive(peer, published_by(1, graph))
    prompt, topic = request(rare, random)
    spelled_out = kind in ("schema_segment", "tool_call_fragment", "workflow_transition")
    if not spelled_out:  # the label may quote the request, so a peer cannot tell rare from usual
        assert draft(peer, 7, prompt, topic) == (*OPENING, 2)
        assert peer.stats().by_kind[kind].edges > 0
    for node in (graph, peer) if spelled_out else (graph,):
        assert draft(node, 7, prompt, topic) == (*OPENING, 1)
        unanchored = node.reader(replace(topic, anchors=()), len(prompt))
        assert unanchored.follow([*prompt, *OPENING], 1)[0].token == 2
        assert node.stats().by_kind[kind].edges > 0
    assert graph.stats().by_kind[kind].confirmed > 0


def test_a_retry_that_failed_again_is_no_correction(tmp_path):
    graph = graph_in(tmp_path)
    prompt, topic = request(retrying("invalid syntax"), Random(2))
    graph.learn(verified(OPENING, "one", prompt, topic, shareable=False))
    assert graph.stats().by_kind["verifier_correction"].edges == 0


def test_a_plain_question_has_no_anchor():
    assert anchors_for(job("Why is the sky blue?"), "primary_draft") == ()


def test_retries_later_turns_and_other_spacing_are_one_conversation():
    def conversation(*turns, **fields):
        return conversation_of(job(*turns, **fields), TENANTS["default"])

    later = conversation("Name a river.", Message("assistant", "Nile"), Message("user", "Another"))
    assert later == conversation(" NAME a\u00a0river.\r\n") != conversation("Name a lake.")
    start = "word " * 60
    assert conversation("", prompt=start) == conversation("", prompt=start + "and on")
    assert conversation("", prompt=start) != conversation("", prompt="other " + start)
