"""`gnusnode fleet status` and `fleet forget`: the list of devices."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from gnusnode.base.constants import Json
from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.cli.client import call, fleet_now
from gnusnode.cli.commands.swarm import peer_id_named
from gnusnode.cli.options import HomeOption, JsonOption
from gnusnode.cli.terminal import columns, count, duration, escape_controls

HEADING = (
    *("NAME", "STATE", "SEEN", "LABELS", "RELEASE", "MODEL", "SPECIALISTS", "MANIFEST"),
    *("STAGED", "OVERRIDES", "REQUESTS", "ERRORS", "LATENCY", "CONFIDENCE", "PEER"),
)
SHARES = ("REQUESTS", "ANSWERED", "UNSURE", "CUT OFF", "FAILED")
MATCHES = ("exact", "near", "missed")
NOW_S = 10
NAMED = 5  # of the devices that have the same fault

Row = tuple[str | None, ...]


def status(
    home: HomeOption = None,
    as_json: JsonOption = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 if a device is offline or has a fault.")
    ] = False,
) -> None:
    """List every device: what it runs, how it is doing, and what is wrong with it."""
    fleet = fleet_now(Home.find(home))
    troubles = list(_faults([_checked(each) for each in fleet["devices"]]))
    if as_json:
        typer.echo(json.dumps(fleet, indent=2))
    elif not check:
        _print_fleet(fleet)
    if check and troubles:
        typer.echo(escape_controls("\n".join(troubles)), err=as_json)
        raise typer.Exit(1)


def forget(
    devices: Annotated[list[str], typer.Argument(metavar="DEVICE...", help="Names or peer ids.")],
    home: HomeOption = None,
) -> None:
    """Drop retired devices from this node's list. No key changes, so they may return."""
    listed = fleet_now(Home.find(home))["devices"]
    by_id, retired = {each["peer_id"]: each for each in listed}, {}
    for given in devices:
        device = by_id.get(peer_id_named(given.strip(), listed))
        if device is None:
            raise GnusError(f"No device has the peer id {given!r}. Nothing was forgotten.")
        if device["online"]:
            raise GnusError(f"{given} is online. Turn it off, or use `gnusnode swarm revoke`.")
        retired[device["peer_id"]] = device["name"] or ""
    call(Home.find(home), "swarm/forget", {"peer_ids": list(retired)})
    for peer_id, name in retired.items():
        typer.echo(escape_controls(f"Forgot {peer_id}  {name}".rstrip()))


def _checked(device: Json) -> Json:
    """An offline device's last faults are old news."""
    if device["state"] == "offline":
        return device | {"faults": ["It is offline."]}
    return device


def _print_fleet(fleet: Json) -> None:
    devices = fleet["devices"]
    _print_table(HEADING, list(map(_device_row, devices)))
    heading = ("DEVICE", "ANSWERS OF", *SHARES, *map(str.upper, MATCHES))
    _print_table(heading, [row for each in devices for row in _answer_rows(each)])
    rows = [row for each in fleet["stages"] for row in _stage_rows(each)]
    _print_table(("STAGE", "DEVICES", *SHARES), rows)
    states = Counter(each["state"] for each in devices)
    tally = ", ".join(f"{number} {state}" for state, number in states.most_common())
    typer.echo(f"{count(len(devices), 'device')}: {tally}.")
    for line in filter(None, (*_faults(devices), fleet["note"])):
        typer.echo(escape_controls(line))


def _print_table(heading: tuple[str, ...], rows: Sequence[Row]) -> None:
    if rows:
        cells = [[escape_controls(cell or "-") for cell in row] for row in rows]
        typer.echo(columns([heading, *cells]) + "\n")


def _device_row(device: Json) -> Row:
    specialists = [f"{each['name']} v{each['version']}" for each in device["specialists"]]
    if device["other_specialists"]:
        specialists.append(f"{device['other_specialists']} not readable here")
    return (
        device["name"],
        device["state"],
        _seen(device),
        ",".join(device["labels"]),
        device["release"],
        device["model"],
        ", ".join(specialists),
        device["rollout"] and device["rollout"]["summary"],
        ", ".join(device["staged"]),
        ", ".join((device["rollout"] or {}).get("overridden", ())),
        _figure(device["requests"], "{:,}"),
        _figure(device["errors"], "{:,}"),
        _figure(device["latency_ms"], "{:,.0f} ms"),
        _figure(device["mean_confidence"], "{:.0%}"),
        device["peer_id"],
    )


def _answer_rows(device: Json) -> Iterator[Row]:
    name = device["name"] or device["peer_id"]
    if not (device["online"] and device["answers"]):
        return
    if device["answers"]["requests"]:
        yield name, "all", *_shares(device["answers"]), *[None] * len(MATCHES)
    for each in device["specialists"]:
        if "answers" in each and each["answers"]["requests"]:
            matches = (_figure(each.get(match), "{:,}") for match in MATCHES)
            yield name, f"{each['name']} v{each['version']}", *_shares(each["answers"]), *matches


def _stage_rows(stage: Json) -> Iterator[Row]:
    yield stage["change"], str(stage["devices"]), *_shares(stage["answers"])
    yield "  the rest", str(stage["rest_devices"]), *_shares(stage["rest"])


def _shares(tally: Json | None) -> Row:
    if not (tally and tally["requests"]):
        return (None,) * len(SHARES)
    requests, answered = tally["requests"], tally["answered"]
    outcomes = (tally[name] for name in ("unsure", "cut_off", "failed"))
    shares = (f"{number / answered:.0%}" if answered else None for number in outcomes)
    return f"{requests:,}", f"{answered / requests:.0%}", *shares


def _seen(device: Json) -> str | None:
    """For a device that is online, when it gave the figures beside this."""
    age_s = device["age_s"] if device["online"] else None
    seconds = device["last_contact_s"] if age_s is None else age_s
    if seconds is None:
        return None
    return "now" if device["online"] and seconds < NOW_S else f"{duration(seconds)} ago"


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
