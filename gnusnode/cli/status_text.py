"""A node's status, in words. Only the standard library, so that it is quick."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from gnusnode.base.constants import MB, Json
from gnusnode.base.home import Home
from gnusnode.cli.client import get
from gnusnode.cli.terminal import count, duration, escape_controls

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
    yield "Node", f"gnusnode {report['version']}, up {duration(report['uptime_s'])}"
    yield "Node", report["name"] + (f" ({', '.join(report['labels'])})" if report["labels"] else "")
    yield "Node", report["peer_id"]
    for fault in report["faults"]:
        yield "Trouble", fault
    if report["safe_mode"]:
        yield "Safe mode", "no speculation, learning or swarm"
    model, engine = report["model"], report["engine"]
    if model is None:
        yield "Model", "none"
        return
    size = f"{model['bytes'] / MB:.0f} MB, context {model['context']}"
    yield "Model", f"{model['name']}, {size}, {count(model['threads'], 'thread')}"
    exact = "exact" if report["exact"] else "not exact: answers may depend on batch size"
    why = f" ({model['fallback']})" if model["fallback"] else ""
    yield "Kernels", f"{model['kernels']}{why}, {exact}"
    if model["tool_format"]:
        yield "Tools", f"format: {model['tool_format']}"
    for each in report["specialists"]:
        yield "Taught", f"{each['name']} v{each['version']}, for the tenant {each['tenant']}"
        counts = "{named} by name, {exact} exact, {near} near; {missed} like it got the bare model"
        yield "Taught", counts.format_map(each)
    yield "Requests", f"{engine['running']} running, {engine['queued']} queued"


def _traffic(traffic: Json) -> Iterator[Row]:
    if not traffic["answers"]:
        yield "Answers", "none yet"
        return
    yield "Answers", f"{traffic['answers']:,}, with {traffic['tokens']:,} tokens"
    if traffic["clock"]["decode_ms"]:
        yield from _by_the_clock(traffic["clock"])
    yield "Decoding", f"{_speed(traffic, 'priced_ms')} plain decoding, modelled on the cost curve"
    yield from _gain(traffic["clock"])
    yield from _drafters("Drafts", traffic)
    if traffic["shadow"]:
        yield "Shadow", f"would be {_speed(traffic['shadow'], 'predicted_ms')}, modelled"
        yield from _drafters("Shadow", traffic["shadow"])
    for family in traffic["families"][:_SHOWN_FAMILIES]:
        line = f"{family['family']}  {family['role']:<14}{_speed(family, 'priced_ms')}"
        if family["shadow"]:
            line += f", would be {_speed(family['shadow'], 'predicted_ms')}"
        yield "Families", f"{line}, modelled over {count(family['answers'], 'answer')}"


def _drafters(label: str, sums: Json) -> Iterator[Row]:
    for name, tally in sums["by_drafter"].items():
        share = tally["accepted"] / tally["drafted"]
        yield label, f"{name:<18}{share:4.0%} of {tally['drafted']:,} accepted"


def _learning(report: Json) -> Iterator[Row]:
    vtg, policy, events = report["vtg"], report["policy"], report["events"]
    size = f"{vtg['bytes'] / MB:.1f} of {vtg['budget_bytes'] / MB:g} MB"
    yield "Shard", f"{count(vtg['edges'], 'edge')}, {size}"
    if policy:
        swarm_has = f"candidate {policy['candidate'][:12]}, generation {policy['generation']}"
        yield "Policy", f"{policy['hash'][:12]} in use; {swarm_has}"
    gossip = f"{events['sent']:,} events sent, {events['received']:,} received"
    joined = report["peers"] or report["addresses"]
    yield "Swarm", f"{count(len(report['peers']), 'peer')}, {gossip}" if joined else "alone"
    for address in report["addresses"]:
        yield "Swarm", address
    if (others := report.get("swarm", {}).get("other_models")) and others not in report["faults"]:
        yield "Swarm", others


def _by_the_clock(clock: Json) -> Iterator[Row]:
    rate = 1000 * clock["tokens"] / clock["decode_ms"]
    answers = count(clock["answers"], "answer")
    yield "Decoding", f"{rate:.0f} tokens/s by the clock, over {answers} that ran alone"
    saved = clock["saved_ms"] / 1000
    gain = f"{duration(saved)} saved" if saved else "no time gained"
    yield "Decoding", f"{clock['speed']:.2f}x the speed of plain decoding at its best, {gain}"


def _gain(clock: Json) -> Iterator[Row]:
    saved, swarm = clock["saved_ms"] / 1000, clock["swarm_saved_ms"] / 1000
    if saved:
        foreseen = f"{count(clock['swarm_tokens'], 'token')} that only peers foresaw"
        yield "Gain", f"{duration(saved - swarm)} by itself"
        yield "Gain", f"{duration(swarm)} from the swarm, with {foreseen}"


def _speed(sums: Json, cost: str) -> str:
    return f"{sums['plain_ms'] / sums[cost] if sums[cost] else 1:.2f}x"
