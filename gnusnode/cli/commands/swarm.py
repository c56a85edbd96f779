"""`gnusnode swarm` and `gnusnode peers`: who is in the swarm, and letting a device in or out."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gnusnode import __version__
from gnusnode.base.constants import Json
from gnusnode.base.errors import GnusError, SettingError, explained
from gnusnode.base.home import Home
from gnusnode.cli.client import call, get
from gnusnode.cli.options import HomeOption, JsonOption, OperatorKeyOption
from gnusnode.cli.terminal import columns, count, escape_controls

if TYPE_CHECKING:
    from gnusnode.cli.operator import Operator

app = typer.Typer(help="Make a swarm's keys, invite a device, revoke one.", no_args_is_help=True)

NewKeyArgument = Annotated[Path, typer.Argument(help="Where to write the new key.")]

_PEER_ID_START = "12D3"
HEADING = ("PEER", "NAME", "MODEL", "DEVICE", "LOAD", "LATENCY", "STANDING", "TENANTS", "DRAFTERS")
STATES = {
    "alone": "This node is in no swarm. Start it with --listen or --bootstrap.",
    "capped": "This node is offline until swarm.monthly_cap_mb allows more traffic.",
    "offline": "This node's network is restarting. Its log says why.",
    "searching": "No member is connected yet.",
}


@app.command()
def init(
    home: HomeOption = None,
    key_file: Annotated[
        Path | None, typer.Option(help="Where to write the key. Default: swarm.key in the home.")
    ] = None,
    operator_key: Annotated[
        Path | None, typer.Option(help="Where to write the key that revokes. Default: beside it.")
    ] = None,
) -> None:
    """Make a swarm key, and the operator's key that can replace it."""
    from gnusnode.swarm.membership.operators import new_swarm_key
    from gnusnode.swarm.protocol.identity import Identity

    key_file = (key_file or Home.find(home).path / "swarm.key").absolute()
    operator_key = (operator_key or key_file.with_suffix(".operator.key")).absolute()
    for path in key_file, operator_key:
        if os.path.lexists(path):
            raise SettingError(f"{path} exists, and a key is never overwritten. Name another file.")
    operator = Identity()
    _write_key(operator_key, operator.seed)
    _write_key(key_file, new_swarm_key(operator))
    typer.echo(
        f"Swarm key:      {key_file}\n"
        f"Operator's key: {operator_key}\n\n"
        "Move the operator's key off this device. Whoever has it decides who stays in the swarm.\n"
        "Start the first node, then run `gnusnode swarm invite`:\n\n"
        "  gnusnode run --listen /ip4/0.0.0.0/tcp/4001 "
        f"--set swarm.key_file={shlex.quote(str(key_file))}"
    )


@app.command()
def invite(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Print what another device needs in order to join. It includes the swarm key."""
    invitation = _ask(home, "swarm/invite")
    if not invitation["bootstrap"]:
        raise GnusError(
            "No device can reach this node. Restart it with --listen /ip4/0.0.0.0/tcp/4001."
        )
    if as_json:
        typer.echo(json.dumps(invitation))
        return
    flags = [f"--set swarm.name={invitation['name']}"]
    typer.echo("# Run this on the new device.")
    if key := invitation["key"]:
        typer.echo("# It holds the swarm's secret key, so send it over a private channel.")
        typer.echo(f"(umask 077 && echo {key} > swarm.key)")
        flags.append('--set swarm.key_file="$PWD/swarm.key"')
    if model := invitation.get("model"):
        typer.echo(_naming_model(model, pullable=invitation["model_can_be_pulled"]))
    flags += [f"--bootstrap {address}" for address in invitation["bootstrap"]]
    typer.echo(" \\\n  ".join(["gnusnode run", *flags]))


@app.command()
def revoke(
    peers: Annotated[list[str], typer.Argument(metavar="PEER...", help="Names or peer ids.")],
    operator_key: Annotated[
        Path, typer.Option(help="The operator's key, from `gnusnode swarm init`.")
    ],
    only: Annotated[
        Path | None,
        typer.Option(help="Keep only the peer ids in this file. Default: all that the node knows."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list who would stay.")] = False,
    home: HomeOption = None,
) -> None:
    """Replace the swarm and tenant keys on every device but these."""
    from gnusnode.cli.operator import Operator

    listed = _read_peer_ids(only) if only else []
    _check_peer_ids([each for each in peers if each.startswith(_PEER_ID_START)] + listed)
    operator = Operator(Home.find(home), operator_key, to_change=not dry_run)
    names = {each["peer_id"]: escape_controls(each["name"] or "") for each in operator.devices}
    peers = [peer_id_named(each.strip(), operator.devices) for each in peers]
    roster = operator.roster
    if roster["peer_id"] in peers:
        raise SettingError("That is this node's own id. Revoke it from another member.")
    revoked = {*roster["revoked"], *peers}
    kept = sorted({roster["peer_id"], *(listed or roster["members"])} - revoked)
    for peer_id in kept:
        typer.echo(f"keep    {peer_id}  {names.get(peer_id, '')}".rstrip())
    for peer_id in peers:
        name = names.get(peer_id, "(never heard of: is it right?)")
        typer.echo(f"revoke  {peer_id}  {name}".rstrip())
    if dry_run:
        return
    _check_connected(operator, kept)
    operator.revoke(kept, revoked)
    typer.echo("The keys are replaced. Each kept member gets them when it next connects.")


@app.command()
def add_operator_key(
    file: NewKeyArgument, operator_key: OperatorKeyOption = None, home: HomeOption = None
) -> None:
    """Make another operator's key, as a spare or for a colleague. It can do all that this can."""
    _appoint(file, operator_key, home, alone=False)
    typer.echo(f"{file} is an operator's key too. Keep it off the devices.")


@app.command()
def replace_operator_key(
    file: NewKeyArgument, operator_key: OperatorKeyOption = None, home: HomeOption = None
) -> None:
    """Make a new operator's key, and end all others, as when one is lost or stolen."""
    _appoint(file, operator_key, home, alone=True)
    typer.echo(f"{file} is now the only operator's key. Keep it off the devices.")
    typer.echo("What the others signed until now stays in force: see `gnusnode fleet history`.")


def _appoint(file: Path, operator_key: Path | None, home: Path | None, *, alone: bool) -> None:
    from gnusnode.cli.operator import Operator
    from gnusnode.swarm.membership.operators import MAX_APPOINTMENTS, MAX_KEYS
    from gnusnode.swarm.protocol.identity import Identity

    operator, new = Operator(Home.find(home), operator_key, to_change=True), Identity()
    members = [each for each in operator.devices if not each["revoked"]]
    _check_connected(operator, [each["peer_id"] for each in members])
    # An older release would take all that the new key signs for forgeries.
    if others := [each for each in members if each["release"] not in (None, __version__)]:
        names = ", ".join(each["name"] or each["peer_id"] for each in others[:5])
        raise SettingError(
            f"Every device must run gnusnode {__version__} first, as this command does. "
            f"{count(len(others), 'device')} ran another when last seen: {escape_controls(names)}."
        )
    operators = operator.authority.operators
    staying = () if alone else operators.appointed or (operator.identity.public_key,)
    if len(staying) == MAX_KEYS or len(operators.chain) == MAX_APPOINTMENTS:
        raise SettingError(
            f"A swarm has at most {MAX_KEYS} operator's keys, and changes them at most "
            f"{MAX_APPOINTMENTS} times."
        )
    _write_key(file, new.seed)
    operator.appoint((*staying, new.public_key))


def _check_connected(operator: "Operator", kept: list[str]) -> None:
    """A node that is cut off may have missed a change of keys, or a member that must stay."""
    neighbours = set(operator.roster["neighbours"])
    if operator.seeks_others:  # the change must not go through a device that it shuts out
        neighbours &= set(kept)
    staying = set(kept) & set(operator.roster["members"]) - {operator.peer_id}
    if staying and not neighbours:
        raise GnusError(
            "This node is connected to no member that stays, so nothing was changed. "
            "`gnusnode peers` says why."
        )


def _naming_model(model: str, *, pullable: bool) -> str:
    if not pullable:
        return f"# The fleet's model is {model}. Copy its file, or send it with `fleet model`."
    return (
        "# The fleet's model. Unlike --model, this lets `gnusnode fleet model` change it later.\n"
        f"export GNUSNODE_MODEL_DEFAULT={shlex.quote(model)}"
    )


def peer_id_named(given: str, devices: list[Json]) -> str:
    """Devices choose their own names, so a name counts only if it fits one of them."""
    from gnusnode.fleet.settings import normalized

    if given.startswith(_PEER_ID_START):
        return given
    wanted = normalized(given).casefold()
    named = [each for each in devices if wanted == (each["name"] or "").casefold() and wanted]
    match [each for each in named if not each["revoked"]] or named[:1]:
        case [device]:
            return str(device["peer_id"])
        case []:
            raise SettingError(
                f"No device is named {given!r}, and that is not a peer id. "
                "`gnusnode fleet status` lists both."
            )
        case several:
            which = ", ".join(f"{each['peer_id']} ({each['state']})" for each in several)
            raise SettingError(f"{len(several)} devices are named {given!r}. Choose from: {which}.")


def _ask(home: Path | None, name: str) -> Json:
    if "swarm" not in get(Home.find(home), "/gnus/v1/status"):
        raise GnusError(STATES["alone"])
    return call(Home.find(home), name)


def _read_peer_ids(path: Path) -> list[str]:
    """Other text is skipped, so that an inventory or an edited --dry-run will do."""
    with explained(f"Cannot read {path}", SettingError):
        peer_ids = re.findall(rf"{_PEER_ID_START}\w+", path.read_text(errors="replace"))
    if not peer_ids:
        raise SettingError(f"{path} holds no peer id.")
    return peer_ids


def _check_peer_ids(peer_ids: list[str]) -> None:
    from gnusnode.swarm.protocol.identity import encrypt_for, public_key_of

    for peer_id in peer_ids:
        try:
            encrypt_for(public_key_of(peer_id), b"")
        except (ValueError, RuntimeError):
            raise SettingError(
                f"{peer_id!r} is not a peer id. `gnusnode peers` lists them."
            ) from None


def _write_key(path: Path, key: bytes) -> None:
    with explained(f"Cannot write {path}", SettingError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(key.hex() + "\n")
            file.flush()
            os.fsync(file.fileno())


def peers(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List the swarm's members, with name, profile, load, latency and standing."""
    status = get(Home.find(home), "/gnus/v1/status")
    swarm = status.get("swarm", {"state": "alone", "quarantined": {}, "unreachable": {}})
    if as_json:
        typer.echo(json.dumps({"peers": status["peers"]} | swarm, indent=2))
        return
    if status["peers"]:
        typer.echo(columns([HEADING, *map(_row, status["peers"])]))
    if swarm["state"] in STATES:
        typer.echo(STATES[swarm["state"]])
    names = swarm.get("names", {})
    for heading, kind in ("In quarantine", "quarantined"), ("Not connected", "unreachable"):
        for peer_id, cause in swarm[kind].items():
            name = f" ({names[peer_id]})" if peer_id in names else ""
            typer.echo(escape_controls(f"{heading}: {peer_id}{name}: {cause}."))
    if others := swarm.get("other_models"):
        typer.echo(others)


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
