"""`gnusnode peers`: who is in the swarm, and why others are not."""

import json

import typer

from gnusnode.cli.client import get
from gnusnode.cli.options import HomeOption, JsonOption
from gnusnode.cli.terminal import columns, escape_controls
from gnusnode.constants import Json
from gnusnode.home import Home

HEADING = ("PEER", "NAME", "MODEL", "DEVICE", "LOAD", "LATENCY", "STANDING", "TENANTS", "DRAFTERS")
STATES = {
    "alone": "This node is in no swarm. Start it with --listen or --bootstrap.",
    "capped": "This node is offline until swarm.monthly_cap_mb allows more traffic.",
    "offline": "This node's network is restarting. Its log says why.",
    "searching": "No member is connected yet.",
}


def peers(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List the swarm's members, with name, profile, load, latency and standing."""
    status = get(Home.find(home), "/gnus/v1/status")
    swarm = status.get("swarm", {"state": "alone", "quarantined": {}, "unreachable": {}})
    if as_json:
        typer.echo(json.dumps({"peers": status["peers"]} | swarm, indent=2))
        return
    if status["peers"]:
        typer.echo(_table(status["peers"]))
    if swarm["state"] in STATES:
        typer.echo(STATES[swarm["state"]])
    names = swarm.get("names", {})
    for heading, kind in ("In quarantine", "quarantined"), ("Not connected", "unreachable"):
        for peer_id, cause in swarm[kind].items():
            name = f" ({names[peer_id]})" if peer_id in names else ""
            typer.echo(escape_controls(f"{heading}: {peer_id}{name}: {cause}."))
    if others := swarm.get("other_models"):
        typer.echo(others)


def _table(members: list[Json]) -> str:
    return columns([HEADING, *map(_row, members)])


def _row(member: Json) -> tuple[str, ...]:
    profile, latency_ms = member["profile"], member["latency_ms"]
    return (
        member["peer_id"],
        escape_controls(member["name"] or "-"),
        profile["model"] or "-",
        profile["device_class"] or "-",
        f"{profile['load']}/{profile['slots']}" if profile["serves_others"] else "-",
        "-" if latency_ms is None else f"{latency_ms:.0f} ms",
        f"{member['standing']:.2f}",
        ",".join(member["tenants"]) or "-",
        ",".join(profile["drafter_backends"]) or "-",
    )
