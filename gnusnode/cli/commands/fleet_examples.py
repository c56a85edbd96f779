"""`gnusnode fleet examples`."""

import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gnusnode.cli.client import call, get
from gnusnode.cli.options import HomeOption, OperatorKeyOption
from gnusnode.cli.terminal import count, escape_controls
from gnusnode.constants import DEFAULT_TENANT
from gnusnode.home import Home

if TYPE_CHECKING:
    from gnusnode.cli.operator import Operator
    from gnusnode.fleet.examples import Gathered

AT_ONCE = 8  # devices whose examples the node holds in memory


def examples(
    file: Annotated[
        Path | None, typer.Argument(help="A new file, of JSON Lines. Default: standard output.")
    ] = None,
    operator_key: OperatorKeyOption = None,
    tenant: Annotated[str, typer.Option(help="Whose examples.")] = DEFAULT_TENANT,
    home: HomeOption = None,
) -> None:
    """Gather the corrections and unsure answers that devices keep, for `gnusnode teach`."""
    from gnusnode.cli.operator import Operator
    from gnusnode.examples.example import compact
    from gnusnode.examples.writer import write_examples
    from gnusnode.fleet.examples import open_boxes

    operator = Operator(Home.find(home), operator_key)
    devices = get(operator.home, "/gnus/v1/fleet")["devices"]
    names = {each["peer_id"]: each["name"] for each in devices if not each["revoked"]}
    online = [each["peer_id"] for each in devices if each["online"]]
    lines, answered = [], set()
    for peer_id, gathered in _gather(operator, tenant, online):
        answered.add(peer_id)
        origin = {"origin": peer_id, "origin_name": names.get(peer_id)}
        lines += [line | origin for line in open_boxes(operator.identity, gathered.boxes)]
        if gathered.left_out_mb:
            _note(f"{names.get(peer_id) or peer_id} left out {gathered.left_out_mb:.1f} MB.")
    lines.sort(key=lambda line: "answer" not in line)
    if file is None:
        sys.stdout.buffer.writelines(compact(line).encode() + b"\n" for line in lines)
    elif lines:
        write_examples(file, lines)
    unsure = sum("answer" not in line for line in lines)
    _note(
        f"Asked {count(len(answered), 'device')}. Corrections: {len(lines) - unsure:,}. "
        f"Unsure answers: {unsure:,}." + f" Wrote {file}." * bool(file and lines)
    )
    if missed := sorted(names[peer_id] or peer_id for peer_id in names.keys() - answered):
        _note(f"No answer from: {', '.join(missed)}.")
    if unsure:
        _note("To teach from an unsure one, give its line an `answer`, or use --teacher.")
    if not lines:
        _note(f"A device keeps corrections only with tenants.{tenant}.keep_feedback = true.")


def _gather(
    operator: "Operator", tenant: str, devices: list[str]
) -> Iterator[tuple[str, "Gathered"]]:
    """The node sends each order along the route by which that device has just reported."""
    import msgspec

    from gnusnode.fleet.examples import EXAMPLES, Gathered, Order
    from gnusnode.swarm.protocol.wire import sign

    tag, domain = operator.tag(tenant), operator.authority.domain(EXAMPLES.name)
    orders = [Order(device, tag, secrets.token_bytes(16)) for device in devices]
    signed = [msgspec.to_builtins(sign(operator.identity, domain, each)) for each in orders]
    for first in range(0, len(signed), AT_ONCE):
        sent = {"tenant": tenant, "orders": signed[first : first + AT_ONCE]}
        reply = call(operator.home, "fleet/examples", sent)
        yield from msgspec.convert(reply["answers"], dict[str, Gathered]).items()


def _note(line: str) -> None:
    typer.echo(escape_controls(line), err=True)
