"""`gnusnode fleet status`: the list of devices."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator

import typer

from gnusnode.base.constants import Json
from gnusnode.base.home import Home
from gnusnode.cli.client import get
from gnusnode.cli.options import HomeOption, JsonOption
from gnusnode.cli.terminal import columns, count, duration, escape_controls

HEADING = (
    *("NAME", "STATE", "SEEN", "LABELS", "RELEASE", "MODEL", "SPECIALISTS", "MANIFEST"),
    *("REQUESTS", "ERRORS", "LATENCY", "CONFIDENCE", "PEER"),
)
NAMED = 5  # of the devices that have the same fault


def status(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List every device: what it runs, how it is doing, and what is wrong with it."""
    fleet = get(Home.find(home), "/gnus/v1/fleet")
    if as_json:
        typer.echo(json.dumps(fleet, indent=2))
        return
    devices = fleet["devices"]
    rows = [[escape_controls(cell or "-") for cell in _device_row(each)] for each in devices]
    states = Counter(each["state"] for each in devices)
    tally = ", ".join(f"{number} {state}" for state, number in states.most_common())
    typer.echo(f"{columns([HEADING, *rows])}\n\n{count(len(devices), 'device')}: {tally}.")
    for line in filter(None, (*_faults(devices), fleet["note"])):
        typer.echo(escape_controls(line))


def _device_row(device: Json) -> tuple[str | None, ...]:
    specialists = [f"{each['name']} v{each['version']}" for each in device["specialists"]]
    if device["other_specialists"]:
        specialists.append(f"{device['other_specialists']} of other tenants")
    return (
        device["name"],
        device["state"],
        _seen(device),
        ",".join(device["labels"]),
        device["release"],
        device["model"],
        ", ".join(specialists),
        device["rollout"] and device["rollout"]["summary"],
        _figure(device["requests"], "{:,}"),
        _figure(device["errors"], "{:,}"),
        _figure(device["latency_ms"], "{:,.0f} ms"),
        _figure(device["mean_confidence"], "{:.0%}"),
        device["peer_id"],
    )


def _seen(device: Json) -> str | None:
    if device["online"]:
        return "now"
    silent_s = device["last_contact_s"]
    return None if silent_s is None else f"{duration(silent_s)} ago"


def _figure(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)


def _faults(devices: list[Json]) -> Iterator[str]:
    """Each fault once, with the devices that have it."""
    names_by_fault = defaultdict[str, list[str]](list)
    for device in devices:
        for fault in device["faults"]:
            names_by_fault[fault].append(device["name"] or device["peer_id"])
    for fault, names in names_by_fault.items():
        more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
        yield f"{', '.join(names[:NAMED])}{more}: {fault}"
