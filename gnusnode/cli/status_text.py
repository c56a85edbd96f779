"""A node's status, in words. Only the standard library, so that it is quick."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from gnusnode.cli.client import get
from gnusnode.cli.terminal import escape_controls
from gnusnode.constants import MB, Json
from gnusnode.home import Home

Row = tuple[str, str]
_SHOWN_FAMILIES = 8


def print_status(home: Path | None, *, as_json: bool) -> None:
    report = get(Home.find(home), "/gnus/v1/status")
    if as_json:
        print(json.dumps(report, indent=2))
        return
    previous, bold = None, "\x1b[1m{}\x1b[0m" if sys.stdout.isatty() else "{}"
    for label, text in (*_node(report), *_traffic(report["traffic"]), *_learning(report)):
        heading = "" if label == previous else label
        print(bold.format(heading.ljust(10)) + escape_controls(text))
        previous = label


def _node(report: Json) -> Iterator[Row]:
    yield "Node", f"gnusnode {report['version']}, up {_duration(report['uptime_s'])}"
    yield "Node", report["peer_id"]
    for trouble in filter(None, (report["trouble"], report["vtg"]["fault"])):
        yield "Trouble", trouble
    if report["safe_mode"]:
        yield "Safe mode", "no speculation, learning or swarm"
    model, engine = report["model"], report["engine"]
    if model is None:
        yield "Model", "none"
        return
    size = f"{model['bytes'] / MB:.0f} MB, context {model['context']}"
    yield "Model", f"{model['name']}, {size}, {_count(model['threads'], 'thread')}"
    exact = "exact" if report["exact"] else "not exact: answers may depend on batch size"
    why = f" ({model['fallback']})" if model["fallback"] else ""
    yield "Kernels", f"{model['kernels']}{why}, {exact}"
    yield "Requests", f"{engine['running']} running, {engine['queued']} queued"


def _traffic(traffic: Json) -> Iterator[Row]:
    if not traffic["answers"]:
        yield "Answers", "none yet"
        return
    yield "Answers", f"{traffic['answers']:,}, with {traffic['tokens']:,} tokens"
    yield "Decoding", _gain(traffic, "priced_ms")
    yield from _drafters("Drafts", traffic)
    if traffic["shadow"]:
        yield "Shadow", "would be " + _gain(traffic["shadow"], "predicted_ms")
        yield from _drafters("Shadow", traffic["shadow"])
    for family in traffic["families"][:_SHOWN_FAMILIES]:
        line = f"{family['family']}  {family['role']:<14}{_speed(family, 'priced_ms')}"
        if family["shadow"]:
            line += f", would be {_speed(family['shadow'], 'predicted_ms')}"
        yield "Families", f"{line} over {_count(family['answers'], 'answer')}"


def _drafters(label: str, sums: Json) -> Iterator[Row]:
    for name, tally in sums["by_drafter"].items():
        share = tally["accepted"] / tally["drafted"]
        yield label, f"{name:<18}{share:4.0%} of {tally['drafted']:,} accepted"


def _learning(report: Json) -> Iterator[Row]:
    vtg, policy, events = report["vtg"], report["policy"], report["events"]
    size = f"{vtg['bytes'] / MB:.1f} of {vtg['budget_bytes'] / MB:g} MB"
    yield "Shard", f"{_count(vtg['edges'], 'edge')}, {size}"
    if policy:
        swarm_has = f"candidate {policy['candidate'][:12]}, generation {policy['generation']}"
        yield "Policy", f"{policy['hash'][:12]} in use; {swarm_has}"
    gossip = f"{events['sent']:,} events sent, {events['received']:,} received"
    joined = report["peers"] or report["addresses"]
    yield "Swarm", f"{_count(len(report['peers']), 'peer')}, {gossip}" if joined else "alone"
    for address in report["addresses"]:
        yield "Swarm", address


def _gain(sums: Json, cost: str) -> str:
    saved = max(0, sums["plain_ms"] - sums[cost]) / 1000
    return f"{_speed(sums, cost)} the speed of plain decoding, {_duration(saved)} saved"


def _speed(sums: Json, cost: str) -> str:
    return f"{sums['plain_ms'] / sums[cost] if sums[cost] else 1:.2f}x"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _duration(seconds: float) -> str:
    for unit, size in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{round(seconds, 1):g} s"
