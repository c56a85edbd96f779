"""`gnusnode fleet teach` and `fleet examples`: from the corrections that devices keep."""

import heapq
import json
import math
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gnusnode.base.constants import DEFAULT_TENANT, Json
from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.cli.client import call, downloaded
from gnusnode.cli.commands.teach import show_addition
from gnusnode.cli.options import (
    HomeOption,
    LabelOption,
    OperatorKeyOption,
    PercentOption,
    TenantOption,
)
from gnusnode.cli.progress import progress_bars
from gnusnode.cli.terminal import count, escape_controls, say

if TYPE_CHECKING:
    from gnusnode.cli.operator import Operator
    from gnusnode.cli.teaching import TaughtSpecialist
    from gnusnode.fleet.manifest.document import SpecialistFile
    from gnusnode.teaching.corrections import Correction

AT_ONCE = 8  # devices that are asked together
SAMPLED = 24  # earlier examples that a refit is tested on
SHOWN = 400  # characters of a correction's question, and of its answer


def teach(
    name: Annotated[str, typer.Argument(help="A specialist that was taught in this home.")],
    operator_key: OperatorKeyOption = None,
    percent: PercentOption = None,
    label: LabelOption = None,
    yes: Annotated[bool, typer.Option("--yes", help="Sign without asking.")] = False,
    drop: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Only mark this new correction as never to be learned."),
    ] = None,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
) -> None:
    """Gather the devices' corrections for a specialist, refit it, test it and publish it."""
    from gnusnode.cli.manifest_editor import ManifestEditor
    from gnusnode.cli.operator import Operator
    from gnusnode.cli.teaching import TaughtSpecialist
    from gnusnode.teaching.corrections import add_corrections, new_corrections
    from gnusnode.teaching.specialists.card import check_name

    check_name(name)
    operator = Operator(Home.find(home), operator_key, to_change=True)
    editor = ManifestEditor(operator, percent, label)
    digest, published, later = _versions(operator, tenant, name, asks=not yes)
    specialist = TaughtSpecialist(operator.home, tenant, name, published=published)
    with progress_bars() as progress, specialist.teaching(math.inf, progress) as run:
        if published and not (run.served.earlier and run.served.earlier.taught):
            raise GnusError(
                f"This home lacks the examples of the manifest's {name} v{published.version}. Run "
                f"this where that was taught, or first give out this home's version, with "
                f"`gnusnode fleet publish {name}`."
            )
        corrections = new_corrections(run, _corrections(operator, tenant))
        rolled_back = _learned_by(later, specialist, run.space.scratch)
        if drop:
            _show(_chosen(corrections.new, drop), rolled_back)
            dropped = "\n".join([*run.served.dropped, *drop])
            specialist.keep("dropped", digest, BytesIO(dropped.encode()))
            typer.echo(f"Dropped. {name} will not learn that, and nothing was signed.")
            return
        if not corrections.new:
            nothing = f"There is no new correction for {name}, so nothing was signed."
            if not yes:
                raise GnusError(nothing)
            typer.echo(nothing)
            return
        _show(corrections.new, rolled_back)
        unchanged = f"Nothing has changed. `fleet teach {name} --drop ID` gets rid of a correction."
        if yes and any(each.id in rolled_back for each in corrections.new):
            raise GnusError(f"What was rolled back is not published again with --yes. {unchanged}")
        added = add_corrections(run, corrections, SAMPLED)
        show_addition(added)
        if added.is_clearly_worse:
            raise GnusError(f"Not published: the refit is clearly worse. {unchanged}")

        def approve() -> None:
            if not (yes or _confirmed(f"Publish {name} v{added.version.card.version}?")):
                raise GnusError(f"Not published. {unchanged}")
            specialist.install(run, added.version)  # first, so that no version lacks its examples

        path = added.version.write(run.space.scratch / "published.gguf")
        editor.publish(str(path), tenant, approve)


def _versions(
    operator: "Operator", tenant: str, name: str, *, asks: bool
) -> tuple[str, "SpecialistFile | None", list["SpecialistFile"]]:
    """The hash of the home's, the manifest's if that is another, and those that were rolled back.

    Refitting another than the manifest's would undo a rollback, or somebody's change.
    """
    from gnusnode.fleet.manifest.document import specialist_key

    listed = call(operator.home, "specialist/list", {"tenant": tenant})["specialists"]
    held = next((each for each in listed if (each["tenant"], each["name"]) == (tenant, name)), None)
    if held is None:
        raise GnusError(f"This node holds no {name} for its model. See `gnusnode specialist list`.")
    key = specialist_key(operator.tag(tenant), name)
    given = [each.specialist for each in operator.entries if each.key == key and each.specialist]
    versions = operator.manifest.versions(key) if operator.manifest else set()
    if not versions:
        return held["hash"], None, []
    own = f"this home's v{held['version']}"
    publish = f"To give out {own}, run `gnusnode fleet publish {name}` first."
    if not given:
        raise GnusError(f"The manifest no longer has {name}. {publish}")
    current = given[-1]
    later = [each for each in versions if each.version > current.version]
    if current.file.hash == held["hash"]:
        return held["hash"], None, later
    say(f"Going on from the manifest's {name} v{current.version}, and not from {own}.")
    if not asks and all(each.file.hash != held["hash"] for each in versions):
        raise GnusError(f"--yes does not replace a version that was never published. {publish}")
    return held["hash"], current, later


def _learned_by(
    versions: Sequence["SpecialistFile"], specialist: "TaughtSpecialist", folder: Path
) -> set[str]:
    """The ids of their corrections, as far as the home has their examples."""
    kept = filter(None, (specialist.examples(folder, each.file.hash) for each in versions))
    return {taught.correction_id(each) for taught in kept for each in taught.corrections}


def _corrections(operator: "Operator", tenant: str) -> Iterator[Json]:
    """Oldest first by the devices' clocks, but each device's in the order of its log."""
    logs = [[line for line in lines if "answer" in line] for lines in _gather(operator, tenant)]
    return heapq.merge(*logs, key=lambda line: str(line.get("kept_at")))


def _chosen(corrections: Sequence["Correction"], ids: Sequence[str]) -> list["Correction"]:
    if unknown := set(ids) - {each.id for each in corrections}:
        raise GnusError(
            f"No new correction has the id {min(unknown)!r}, so none was dropped. To undo one "
            "that was learned, roll back first, or post the right answer."
        )
    return [each for each in corrections if each.id in ids]


def _show(corrections: Sequence["Correction"], rolled_back: set[str]) -> None:
    for correction in corrections:
        mark = " (rolled back)" * (correction.id in rolled_back)
        typer.echo(escape_controls(f"{correction.id}, from {correction.device}{mark}:"))
        for turn in correction.example.turns():
            calls = [f"{each.name} {each.arguments}" for each in turn.calls]
            answer = " ".join([turn.content, *calls]).strip()
            typer.echo(f"  {_quoted(turn.question)} -> {_quoted(answer)}")


def _quoted(text: str) -> str:
    """On one line, with all that is invisible escaped."""
    rest = f" and {count(len(text) - SHOWN, 'more character')}" if len(text) > SHOWN else ""
    return repr(text[:SHOWN]) + rest


def _confirmed(question: str) -> bool:
    with suppress(typer.Abort):  # Ctrl-C, or no input
        return typer.confirm(question)
    return False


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
    from gnusnode.teaching.examples.example import compact
    from gnusnode.teaching.examples.files import write_examples

    corrections, unsure = list[bytes](), list[bytes]()
    for kept in _gather(Operator(Home.find(home), operator_key), tenant):
        for line in kept:
            kind = corrections if "answer" in line else unsure
            kind.append(compact(line).encode() + b"\n")
    lines = corrections + unsure
    if file is None:
        sys.stdout.buffer.writelines(lines)
    elif lines:
        write_examples(file, map(json.loads, lines))
        say(f"Wrote {file}.")
    if unsure:
        say("To teach from an unsure one, give its line an `answer`, or use --teacher.")


def _gather(operator: "Operator", tenant: str) -> Iterator[Iterator[Json]]:
    """The lines of each device that answers, to be read in turn. Then it says who did not."""
    from gnusnode.teaching.feedback_log import KeptReader

    members = [each for each in operator.devices if not each["revoked"]]
    silent = {each["peer_id"]: each["name"] or each["peer_id"] for each in members}
    online, reader = [each["peer_id"] for each in members if each["online"]], KeptReader()
    for peer_id, texts in _ask(operator, tenant, online):
        name = silent.pop(peer_id)
        origin = {"origin": peer_id, "origin_name": name}
        yield (line | origin for line in reader.lines(texts, name))
    say(f"Asked {count(len(members) - len(silent), 'device')}. {reader.totals}")
    for note in reader.notes():
        say(note)
    if silent:
        say(f"No answer from: {', '.join(sorted(silent.values()))}.")
    if not (reader.corrections or reader.unsure):
        say(f"A device keeps corrections only with tenants.{tenant}.keep_feedback = true.")


def _ask(
    operator: "Operator", tenant: str, devices: list[str]
) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Each device that answered, and its lines.

    The node sends each order along the route by which that device has just reported.
    """
    import msgspec

    from gnusnode.fleet.examples import EXAMPLES, Order, open_boxes
    from gnusnode.swarm.protocol.wire import sign

    tag, domain = operator.tag(tenant), operator.authority.domain(EXAMPLES.name)
    orders = [Order(device, tag, secrets.token_bytes(16)) for device in devices]
    signed = [msgspec.to_builtins(sign(operator.identity, domain, each)) for each in orders]
    for first in range(0, len(signed), AT_ONCE):
        sent = {"tenant": tenant, "orders": signed[first : first + AT_ONCE]}
        with downloaded(operator.home, "fleet/examples", sent) as (file, reply):
            for device in reply["answered"]:
                file.seek(0)
                pairs = (msgspec.json.decode(line, type=tuple[str, bytes]) for line in file)
                boxes = (box for sender, box in pairs if sender == device)
                yield device, open_boxes(operator.identity, boxes)
