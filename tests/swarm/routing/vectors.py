"""`python -m tests.swarm.routing.vectors` writes protocols/vectors/routing.json."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import structs

from gnusnode.inference.chat.job import Answer, CallDelta, Delta, Job, Verdict
from gnusnode.inference.engine.request import SamplingParams, Timings, Token
from gnusnode.inference.model.messages import Message, Tool
from gnusnode.inference.policy.outcome import DrafterStats, SpeculationStats
from gnusnode.swarm.protocol.wire import encode
from gnusnode.swarm.routing.messages import Refusal, RouteReply, to_delta, to_done, to_request

FILE = Path(__file__).parents[3] / "protocols" / "vectors" / "routing.json"

JOB = Job(
    "0f3a",
    SamplingParams(temperature=0.5, seed=7),
    (Message("user", "Ping"),),
    tools=(Tool("ping", "Send a ping.", {"type": "object"}),),
    max_tokens=8,
    resume=(19556,),
)
DONE = Answer(
    content="",
    calls=(),
    finish_reason="tool_calls",
    tokens=(),
    prompt_tokens=31,
    cached_tokens=24,
    prediction=(0, 0),
    timings=Timings(0.5, 40.0, 60.0),
    account=SpeculationStats(
        8, 4, {"vtg_lookup": DrafterStats(5, 4, 4, 30.0)}, ((2, 2), (2, 2)), 40.0, 70.0
    ),
    shadow=None,
    role="tool_support",
    family="0123456789abcdef",
    verdicts={"tool_dry_run": Verdict(True, "ping: Valid against the schema.", 0.25)},
    repairs=0,
    policy_hash="fedcba9876543210",
    node="",
)
TOKEN = Token(17, b"{}", "schema_rule", -0.25, ((b"{}", -0.25),))
DELTA = Delta("", (CallDelta(0, "{}", "call_1", "ping"),), (TOKEN,))
ASK = to_request(JOB, "ab" * 32)

VALID = {
    "ask": ASK,
    "keep-alive": RouteReply(),
    "delta": RouteReply((to_delta(DELTA),)),
    "done": RouteReply(done=to_done(DONE)),
    "refusal": RouteReply(refusal=Refusal("quota", "It has spent its quota for this hour.")),
}


def _asking(**changes):
    return "Ask", {"job": structs.replace(ASK.job, **changes), "fingerprint": ASK.fingerprint}


INVALID = {
    "both messages and a prompt": _asking(prompt="Ping"),
    "a named tool that is not offered": _asking(tool_choice="named", named_tool="pong"),
    "a temperature that is not a number": _asking(sampling=SamplingParams(float("nan"))),
    "a repeat penalty of 0": _asking(sampling=SamplingParams(repeat_penalty=0)),
    "a schema that is not JSON": _asking(schema={"const": b"bytes"}),
    "no tokens allowed": _asking(max_tokens=0),
    "both done and refused": ("Reply", {"done": to_done(DONE), "refusal": Refusal("busy", "")}),
    "a negative token": ("Reply", {"deltas": [Delta("", (), (replace(TOKEN, id=-1),))]}),
    "text outside the deltas": ("Reply", {"done": structs.replace(to_done(DONE), content="Pong")}),
    "a negative count": ("Reply", {"done": structs.replace(to_done(DONE), prompt_tokens=-1)}),
    "an endless time": (
        "Reply",
        {"done": structs.replace(to_done(DONE), timings=Timings(0, 0, float("inf")))},
    ),
}


def vectors():
    valid = [
        {
            "name": name,
            "kind": "Reply" if isinstance(frame, RouteReply) else "Ask",
            "fields": json.loads(msgspec.json.encode(frame)),
            "hex": encode(frame).hex(),
        }
        for name, frame in VALID.items()
    ]
    invalid = [
        {"name": name, "kind": kind, "hex": encode(frame).hex()}
        for name, (kind, frame) in INVALID.items()
    ]
    return {"protocol": "/gnus/route/2", "valid": valid, "invalid": invalid}


if __name__ == "__main__":
    FILE.write_text(json.dumps(vectors(), indent=1) + "\n")
