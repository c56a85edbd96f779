"""`gnusnode teach`: train a specialist on examples, test it, and install it if it is better."""

import math
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, BadParameter, Option

from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home, write_output
from gnusnode.cli.client import Overrides, call, download
from gnusnode.cli.commands.specialist import install, next_version
from gnusnode.cli.commands.train import require
from gnusnode.cli.options import HomeOption, SetOption, TenantOption
from gnusnode.cli.progress import progress_bars
from gnusnode.cli.terminal import escape_controls
from gnusnode.inference.model.progress import Progress

if TYPE_CHECKING:
    from gnusnode.teaching.adapter.run import Candidate, Served
    from gnusnode.teaching.examples.example import Example

LABELLING = 0.5  # of the time, at most


def teach(
    name: Annotated[str, Argument(help="What to call the specialist.")],
    files: Annotated[list[Path], Argument(help="JSON Lines of requests with their answers.")],
    minutes: Annotated[float, Option(min=0.1, help="The most time that it may take.")] = 20,
    teacher: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Get missing answers from this OpenAI server, with the key in TEACHER_API_KEY.",
        ),
    ] = None,
    teacher_model: Annotated[
        str | None, Option(metavar="NAME", help="The teacher's model. Default: its first.")
    ] = None,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Teach the node a job from examples. It is installed only if it answers them better."""
    deadline = time.monotonic() + 60 * minutes
    from gnusnode.teaching.dataset import split_turns
    from gnusnode.teaching.examples.check import check
    from gnusnode.teaching.examples.files import read_examples
    from gnusnode.teaching.specialists.card import NAME, NAME_RULE

    if not re.match(NAME, name):
        raise BadParameter(f"a specialist's name has {NAME_RULE}", param_hint="NAME")
    if not math.isfinite(minutes):
        raise BadParameter("it must be a number", param_hint="--minutes")
    if teacher_model and not teacher:
        raise BadParameter("it needs --teacher", param_hint="--teacher-model")
    require("torch", "transformers")
    examples, place = read_examples(files), Home.find(home)
    call(place, "specialist/list", {"tenant": tenant}, overrides)  # A wrong home or tenant shows.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_bars() as progress:
            if teacher:
                path = files[0].with_suffix(".labelled.jsonl")
                seconds = LABELLING * 60 * minutes
                examples = _label(examples, teacher, teacher_model, path, seconds, progress)
            warnings = check(examples)
            for warning in warnings:
                _say(f"Warning: {warning}")
            sides = split_turns(examples)
            _say(f"Examples: {len(sides[0])} to train on, and {len(sides[1])} held back.")
            _run(name, tenant, place, overrides, sides, deadline, progress)
    except* KeyboardInterrupt:
        raise GnusError("Interrupted. The same command goes on from the last checkpoint.") from None
    if warnings:
        _say("Mind the warnings above: a test on held-back examples cannot show what a file lacks.")


def _label(
    examples: Sequence["Example"],
    url: str,
    model: str | None,
    path: Path,
    seconds: float,
    progress: Progress,
) -> list["Example"]:
    import trio

    from gnusnode.teaching.examples.label import Labelled, label

    async def in_time() -> Labelled:
        with trio.move_on_after(seconds):
            return await label(examples, url, path, model, progress)
        raise GnusError(
            f"The teacher has used half of --minutes. Its answers so far are in {path}, and the "
            "same command goes on from there."
        )

    labelled = trio.run(in_time)
    for note in labelled.notes:
        _say(note)
    return labelled.examples


def _run(
    name: str,
    tenant: str,
    home: Home,
    overrides: list[str] | None,
    sides: tuple[list["Example"], list["Example"]],
    deadline: float,
    progress: Progress,
) -> None:
    from gnusnode.node.node import open_scratch_node
    from gnusnode.teaching.adapter.run import Teaching
    from gnusnode.teaching.scoring import is_better
    from gnusnode.teaching.specialists.card import write_specialist
    from gnusnode.teaching.workspace import workspace

    with workspace(home, home.tenant_folder("teaching", tenant) / name, open_scratch_node) as space:
        served = _read_served(home, overrides, tenant, name, space.scratch, progress)
        candidate = Teaching(name, space, served, deadline, progress, _say).run(*sides)
        typer.echo(escape_controls("\n".join(_describe(candidate))))
        if not is_better(candidate.after, candidate.before):
            typer.echo("Not installed: it is no better than what serves this job now.")
            return
        version, path = next_version(home, tenant, name, overrides), space.scratch / "final.gguf"
        card = replace(candidate.card, version=version, created=int(time.time()))
        write_specialist(path, card, candidate.weights)
        install(home, path, tenant, overrides)
    reach = "like the examples, and those " * bool(card.families) + f"whose `model` is {name}"
    typer.echo(f"Installed {name}, version {version}. It answers requests {reach}.")


def _read_served(
    home: Home, overrides: Overrides, tenant: str, taught: str, folder: Path, progress: Progress
) -> "Served":
    """Through the node's commands, since the operator may be unable to read the service's files."""
    import msgspec

    from gnusnode.inference.model.files import cache
    from gnusnode.inference.model.settings import ModelSettings
    from gnusnode.teaching.adapter.run import Served

    model = call(home, "model/describe", {}, overrides)
    settings = msgspec.convert(model["settings"], ModelSettings, dec_hook=lambda _, at: Path(at))
    path, fingerprint = None, bytes.fromhex(model["fingerprint"])
    with suppress(GnusError, OSError):
        if (own := cache.find(settings.name)) and cache.fingerprint(own) == fingerprint:
            path = own.absolute()
    if path is None:
        progress("Copying the node's model", 0, 1)
        path = folder / "model.gguf"
        download(home, "model/export", {}, path, overrides)
        if cache.fingerprint(path) != fingerprint:
            raise GnusError("The node changed its model meanwhile. Run the command again.")
    if settings.template_file and model["template"]:
        settings = replace(settings, template_file=folder / "template.jinja")
        write_output(folder / "template.jinja", [model["template"].encode()])
    listing = call(home, "specialist/list", {}, overrides)
    files, free_bytes = {}, listing["budget_bytes"]
    for each in listing["specialists"]:
        name = each["name"]
        if (each["tenant"], name) != (tenant, taught):
            free_bytes -= each["bytes"]
        if each["tenant"] == tenant:
            files[name], named = folder / f"{name}.served.gguf", {"tenant": tenant, "name": name}
            download(home, "specialist/export", named, files[name], overrides)
    return Served(replace(settings, name=str(path)), model["fingerprint"], files, free_bytes)


def _describe(candidate: "Candidate") -> Iterator[str]:
    from gnusnode.teaching.examples.report import headline
    from gnusnode.teaching.scoring import likeness
    from gnusnode.teaching.specialists.confidence import MIN_EXAMPLES

    for label, report in ("Before", candidate.before), ("After", candidate.after):
        line = f"{label + ':':7} {headline(report.right)}"
        if (share := likeness(report)) is not None:
            line += f", with {share:.0%} of the examples' wording"
        if report is candidate.before:
            line += f", by {', '.join(report.specialists()) or 'the bare model'}"
        yield line
    if candidate.steps < candidate.planned_steps:
        yield (
            f"There was time for {candidate.steps} of {candidate.planned_steps} steps. "
            "More --minutes may make it better."
        )
    if candidate.card.head:
        yield "In the time that was left it got a head of its own, to draft with."
    if candidate.card.calibration is None:
        yield f"Its answers have no confidence: that takes {MIN_EXAMPLES} held-back examples."


def _say(text: str) -> None:
    print(escape_controls(text), file=sys.stderr)  # through sys.stderr, which the bar redirects
