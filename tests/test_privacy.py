"""What an answer took from its request stays on the node, however often it recurs."""

import json
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest

from gnusnode.inference.chat.job import Job
from gnusnode.inference.chat.prompt.builder import prepare
from gnusnode.inference.chat.prompt.scope import anchors_for
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.messages import Message, Omitted, ToolCall
from gnusnode.inference.vtg.types import Anchor, EdgeKind, VerifiedAnswer
from tests.support.daemons import LOOPBACK, eventually
from tests.support.graphs import TENANTS, graph_in, published_by, receive
from tests.support.hosts import KEY

CONVERSATIONS = 20
OPENING, CLOSING = "Certainly, here it comes:\n", "\nGood luck, friend!"
# Two secrets of each kind, and how an answer changes them.
SECRETS = {
    "name": ("Zebrowski", "Mbappuzo", str.upper),
    "spelt name": ("Zyb", "Qwj", " ".join),
    "card": ("4111 1111 1111 1234", "5500 0000 0000 0004", lambda card: card.replace(" ", "")),
    "door code": ("4291", "770153", "-".join),
    "password": ("zK7#qpw!", "Bv$2xj&mm", str.swapcase),
}


def asking(*messages, **fields):
    return Job("id", SamplingParams(), messages, **fields)


def user(text):
    return Message("user", text)


def calling(argument, result):
    call = ToolCall("1", "look_up", json.dumps({"k": argument}))
    return user("Go."), Message("assistant", "", (call,)), Message("tool", result, tool_call_id="1")


PLACES = {
    "system": lambda secret: asking(Message("system", f"Keep {secret} safe."), user("Go.")),
    "user": lambda secret: asking(user(f"Keep {secret}")),
    "assistant": lambda secret: asking(user("Go."), Message("assistant", secret), user("Again.")),
    "thought": lambda secret: asking(
        user("Go."), Message("assistant", "OK", reasoning=secret), user("Again.")
    ),
    "tool call": lambda secret: asking(*calling(secret, "OK")),
    "tool result": lambda secret: asking(*calling("x", json.dumps({"k": secret}))),
    "edit's instruction": lambda secret: asking(user(f"Rename x to {secret}\n```\nx\n```")),
    "raw prompt": lambda secret: asking(prompt=f"Keep {secret}"),
    "template argument": lambda secret: asking(user("Go."), template_args={"k": [secret]}),
}


def answered(model, job, text, conversation="", omit=None):
    """The job, as the engine would report it had the model written `text`."""
    anchors = anchors_for(job, "code")
    request = prepare(job, model, TENANTS["default"], role="code", anchors=anchors, omit=omit)
    prompt = request.request.prompt
    tokens = (*prompt, *model.tokenizer.encode(text))
    topic = request.request.topic
    return VerifiedAnswer(topic, conversation, tokens, len(prompt), frozenset(), True, 1.0)


def published(folder, verified):
    graph = graph_in(folder)
    for conversation in range(CONVERSATIONS):
        graph.learn(replace(verified, conversation=str(conversation)))
        for at in range(verified.start, len(verified.tokens)):
            cue = Anchor(EdgeKind.FILL_PATTERN, str(verified.tokens[at - 2 : at]))
            noted = replace(verified, conversation=str(conversation))
            graph.note(noted, cue, verified.tokens[at], range(at - 2, at + 1))
    return published_by(1, graph)


def contents(fragments):
    return {(each.label.family, *edge) for each in fragments for edge in each.edges.tolist()}


@pytest.mark.parametrize("place", PLACES)
def test_what_leaves_is_the_same_whatever_the_secret(model, tmp_path, place):
    """So a peer learns nothing of one, and has nothing to test a guess against."""
    own_words = set(model.tokenizer.encode(OPENING + CLOSING))
    for kind, (*secrets, written) in SECRETS.items():
        sent = []
        for secret in secrets:
            verified = answered(model, PLACES[place](secret), OPENING + written(secret) + CLOSING)
            sent.append(contents(published(tmp_path / secret, verified)))
        assert sent[0] == sent[1], kind
        assert sent[0] and {token for _, _, token, *_ in sent[0]} <= own_words, kind


def test_a_specialists_instructions_stay_home_though_the_request_left_them_out(model, tmp_path):
    omit = Omitted("The manager is Zebrowski.")
    verified = answered(model, asking(user("Who?")), "Zebrowski", omit=omit)
    assert published(tmp_path, verified) == []


def test_a_peer_drafts_what_follows_a_copied_run_that_it_has_never_seen(model, tmp_path):
    peer, text = graph_in(tmp_path / "peer"), OPENING + "{}" + CLOSING
    theirs = answered(model, PLACES["system"]("Zebrowski"), text.format("Zebrowski"))
    receive(peer, published(tmp_path, theirs))
    ours = answered(model, PLACES["system"]("Mbappuzo Jr"), text.format("Mbappuzo Jr"))
    reader = peer.reader(ours.topic, ours.start)
    for at in range(ours.start, len(ours.tokens)):
        if at not in ours.copied:
            assert reader.follow(ours.tokens[:at], 1)[0].token == ours.tokens[at]


def test_counts_do_not_show_how_often_a_common_word_was_also_a_secret(model, tmp_path):
    sent = []
    for repeats in 0, 50:
        graph, random = graph_in(tmp_path / str(repeats)), Random(repeats)
        for conversation in "ab":
            graph.learn(answered(model, asking(user("Go.")), "sunshine today", conversation))
        secret = answered(model, asking(user("Keep sunshine today")), "sunshine today")
        for _ in range(repeats):
            graph.learn(replace(secret, conversation=str(random.random())))
        edges = np.concatenate([each.edges for each in published_by(1, graph)])
        sent.append(sorted(edges[["state", "token", "accepts"]].tolist()))
    assert sent[0] == sent[1]


def test_two_fresh_nodes_help_each_other_and_keep_their_secrets(start_daemon, tmp_path):
    (tmp_path / "swarm.key").write_text(KEY.hex())
    keyed = {"swarm.key_file": tmp_path / "swarm.key"}
    first = start_daemon(keyed, "--listen", LOOPBACK)
    second = start_daemon(keyed, "--listen", LOOPBACK, "--bootstrap", first.address)
    graph_only = {"drafters": ["schema_rule", "vtg_lookup"], "learn": False}

    def from_peers(node, asked, **fields):
        drafted = node.chat(asked, gnus=graph_only, **fields)["gnus"]["by_drafter"]
        return drafted.get("vtg_lookup", {}).get("accepted", 0)

    def about_card(question):
        system = "Reply with the card number 4111 2957 3860 1234, and nothing else."
        return [
            {"role": "system", "content": system},
            {"role": "user", "content": question},
            {"role": "assistant", "content": "4111 "},
        ]

    for number in range(CONVERSATIONS):
        reply = first.chat(about_card(f"Card for order {'x' * number}y?"), max_tokens=14)
    assert "2957 3860" in reply["choices"][0]["message"]["content"]
    assert from_peers(first, about_card("Card?"), max_tokens=14) > 8  # at home it is drafted

    examples = (Path(__file__).parents[1] / "examples/faults.jsonl").read_text().splitlines()
    *reports, new_report = [json.loads(line) for line in examples[:7]]
    for report in reports:
        first.chat(report["messages"][:-1], response_format=report["response_format"])
    for question in "Name a river.", "Name a river, please.", "Please name a river.":
        second.chat(question, max_tokens=20)
    schema = {"response_format": new_report["response_format"]}
    eventually(lambda: from_peers(second, new_report["messages"][:-1], **schema))
    eventually(lambda: from_peers(first, "Name a river.", max_tokens=20))
    assert from_peers(second, about_card("Card?"), max_tokens=14) == 0
