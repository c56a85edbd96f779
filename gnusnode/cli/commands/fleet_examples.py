"""`gnusnode fleet examples`."""

import base64
import secrets
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gnusnode.cli.client import call, get
from gnusnode.cli.options import HomeOption, OperatorKeyOption
from gnusnode.cli.terminal import count, escape_controls
from gnusnode.constants import DEFAULT_TENANT, Json
from gnusnode.home import Home

if TYPE_CHECKING:
    from gnusnode.cli.operator import Operator

AT_ONCE = 8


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
    for peer_id, reply in _gather(operator, tenant, online):
        answered.add(peer_id)
        origin = {"origin": peer_id, "origin_name": names.get(peer_id)}
        boxes = list(map(base64.b64decode, reply["boxes"]))
        lines += [line | origin for line in open_boxes(operator.identity, boxes)]
        if left_out := reply["left_out_mb"]:
            _note(f"{names.get(peer_id) or peer_id} left out {left_out:.1f} MB.")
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


def _gather(operator: "Operator", tenant: str, online: list[str]) -> Iterator[tuple[str, Json]]:
    """Breadth first over the connections that exist. Then whoever is left is dialled."""
    import msgspec

    from gnusnode.fleet.examples import EXAMPLES, MAX_HOPS, Order
    from gnusnode.swarm.protocol.wire import sign

    tag, domain = operator.tag(tenant), operator.authority.domain(EXAMPLES.name)

    def ask(route: tuple[str, ...]) -> Json:
        """A route starts at this node."""
        order = sign(operator.identity, domain, Order(route[-1], tag, secrets.token_bytes(16)))
        sent = {"tenant": tenant, "order": msgspec.to_builtins(order), "via": route[1:-1]}
        return call(operator.home, "fleet/examples", sent)

    me = operator.peer_id
    routes: list[tuple[str, ...]] = [(me,)]
    routed, unanswered, dialled = {me}, set(online), False
    with ThreadPoolExecutor(AT_ONCE) as pool:
        while routes:
            onward: list[tuple[str, ...]] = []
            for route, reply in zip(routes, pool.map(ask, routes), strict=True):
                if "failed" in reply:
                    continue
                unanswered.discard(route[-1])
                yield route[-1], reply
                if len(route) <= MAX_HOPS:
                    new = unanswered.intersection(reply["neighbours"]) - routed
                    onward += [(*route, peer) for peer in new]
                    routed |= new
            if not (onward or dialled):
                onward, dialled = [(me, peer) for peer in unanswered - {me}], True
                routed |= unanswered
            routes = onward


def _note(line: str) -> None:
    typer.echo(escape_controls(line), err=True)
