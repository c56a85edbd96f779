"""`gnusnode policy`: what the policy does, what it has gained, and overruling it."""

import json
from typing import Annotated

import typer

from gnusnode.base.constants import Json
from gnusnode.base.home import Home
from gnusnode.cli.client import call
from gnusnode.cli.options import HomeOption, JsonOption

app = typer.Typer(help="See and steer the learned speculation policy.", no_args_is_help=True)


PLOT_COLUMNS, PLOT_LINES = 60, 8
LISTED = 10  # generations
NOTABLE_TRUST = 0.25
SHORT = 12  # digits of a hash


@app.command()
def show(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Say what the policy in use does, and what it has gained."""
    state = call(Home.find(home), "policy/show")
    typer.echo(json.dumps(state, indent=2) if as_json else "\n".join(describe(state)))


@app.command()
def history(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Plot fitness by generation."""
    records = call(Home.find(home), "policy/history")["history"]
    typer.echo(json.dumps(records, indent=2) if as_json else "\n".join(format_history(records)))


@app.command()
def pin(
    policy: Annotated[
        str | None,
        typer.Argument(help="`start`, `candidate` or a hash's first digits. Default: the active."),
    ] = None,
    off: Annotated[bool, typer.Option("--off", help="Let the node promote again.")] = False,
    home: HomeOption = None,
) -> None:
    """Keep to one policy, across restarts too. The node still helps the swarm to learn."""
    typer.echo(_in_use(call(Home.find(home), "policy/pin", {"policy": policy, "off": off})))


@app.command()
def rollback(home: HomeOption = None) -> None:
    """Go back to the policy before the active one, and pin it."""
    typer.echo(_in_use(call(Home.find(home), "policy/rollback")))


def describe(state: Json) -> list[str]:
    lines = [_in_use(state), _gain(state), _learning(state), ""]
    for decisions in state["decisions"]:
        lines += _behaviour(decisions)
    return lines


def format_history(records: list[Json]) -> list[str]:
    if not records:
        return ["No generation has been tried here yet. That takes about ten answered requests."]
    gains = [record["candidate"] / record["start"] - 1 for record in records]
    lines = ["Fitness over the starting policy, on held-back traces (* promoted, . not):", ""]
    lines += _plot(records[-PLOT_COLUMNS:], gains[-PLOT_COLUMNS:])
    lines += ["", "Generation  Candidate     Signers  Fitness     Gain"]
    for record, gain in list(zip(records, gains, strict=True))[-LISTED:]:
        lines.append(
            f"{record['generation']:>10}  {record['hash'][:SHORT]}  {record['signers']:>7}  "
            f"{record['candidate']:>6.2f}x  {gain:>+7.1%}" + "  promoted" * record["promoted"]
        )
    return lines


def _plot(records: list[Json], gains: list[float]) -> list[str]:
    low, high = min(*gains, 0), max(*gains, 0.01)
    step = (high - low) / (PLOT_LINES - 1)
    lines = []
    for level in reversed(range(PLOT_LINES)):
        cells = (
            ".*"[record["promoted"]] if round((gain - low) / step) == level else " "
            for record, gain in zip(records, gains, strict=True)
        )
        lines.append(f"{low + level * step:>+7.1%} |{''.join(cells)}".rstrip())
    span = f"generation {records[0]['generation']} to {records[-1]['generation']}"
    return [*lines, f"{'':>8}+{'-' * len(records)}", f"{'':>9}{span}"]


def _in_use(state: Json) -> str:
    generation = state["active_generation"]
    origin = f"from generation {generation}" if generation else f"the `{state['start']}` start"
    pinned = " It is pinned, until `gnusnode policy pin --off`." * state["pinned"]
    return f"Policy {state['hash'][:SHORT]} is in use, {origin}.{pinned}"


def _gain(state: Json) -> str:
    if not state["history"]:
        return "It has not been tried on this node's traffic yet."
    last = state["history"][-1]
    return (
        f"At the last trial, the policy then in use replayed at {last['active']:.2f}x plain "
        f"decoding: {last['active'] / last['start'] - 1:+.1%} against the starting policy."
    )


def _learning(state: Json) -> str:
    return (
        f"The candidate is {state['candidate'][:SHORT]}, generation {state['generation']}, scored "
        f"by {state['signers']}. Learning is {'on' if state['learn'] else 'off'} and promotion is "
        f"{'automatic' if state['promote'] else 'manual'}, with {state['traces']} traces on a "
        f"device whose cost curve is {state['device_class']}."
    )


def _behaviour(one: Json) -> list[str]:
    def opinion(name: str) -> str:
        trust: float = one["trust"].get(name, 0)
        return (
            name + " (trusted)" * (trust > NOTABLE_TRUST) + " (doubted)" * (trust < -NOTABLE_TRUST)
        )

    family = f", family {one['family'][:8]}" if one["family"] else ""
    verifier = f", checked by {one['verifier']}" if one["verifier"] else ""
    shape = "a tree of two branches" if one["branches"] > 1 else "one chain"
    return [
        f"{one['role']}{family}{verifier}:",
        f"  drafts {shape}, up to {one['depth']} guesses deep and {one['width']} tokens in all, "
        f"while a guess has a {one['threshold']:.0%} chance",
        f"  may ask {', '.join(map(opinion, one['drafters']))}; prefers the {one['head']} head",
        f"  counts a rejected token at {one['rollback_weight']:.2f}x its time; "
        f"promotes {one['promotion']:.0%} of new edges to the shard",
    ]
