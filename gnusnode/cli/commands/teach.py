"""`gnusnode teach`: make a specialist from examples, or add to one."""

import math
import re
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, BadParameter, Option

from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.cli.commands.feedback import kept_lines
from gnusnode.cli.options import (
    HomeOption,
    InputOption,
    InstructionsOption,
    OutputOption,
    SetOption,
    TenantOption,
)
from gnusnode.cli.progress import progress_bars
from gnusnode.cli.terminal import escape_controls, say
from gnusnode.inference.model.progress import Progress

if TYPE_CHECKING:
    from gnusnode.cli.teaching import TaughtSpecialist
    from gnusnode.teaching.corrections import Addition
    from gnusnode.teaching.examples.evaluation import Evaluation
    from gnusnode.teaching.examples.example import Example
    from gnusnode.teaching.examples.tables.table_job import ExampleSet, TableJob
    from gnusnode.teaching.steps import SpecialistVersion, Teaching
    from gnusnode.teaching.taught import TaughtExamples

LABELLING = 0.5  # of the time, at most
SKEWED = 0.8  # the share that one answer gets right, from which a score misleads


def teach(
    name: Annotated[str, Argument(help="What to call the specialist.")],
    files: Annotated[
        list[Path] | None,
        Argument(help="Tables, or JSON of requests with answers. Default: what it was taught."),
    ] = None,
    inputs: InputOption = None,
    outputs: OutputOption = None,
    instructions: InstructionsOption = None,
    quick: Annotated[bool, Option("--quick", help="Train no adapter.")] = False,
    add: Annotated[bool, Option("--add", help="Learn these as well as what it knows.")] = False,
    feedback: Annotated[
        bool, Option("--feedback", help="Add the corrections that this node keeps for it.")
    ] = False,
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
    from gnusnode.cli.teaching import TaughtSpecialist
    from gnusnode.teaching.corrections import add_examples, kept_examples
    from gnusnode.teaching.dataset import split_turns
    from gnusnode.teaching.examples.files import read_files
    from gnusnode.teaching.examples.tables.table_job import TableOptions
    from gnusnode.teaching.specialists.card import NAME, NAME_RULE
    from gnusnode.teaching.taught import TaughtExamples

    if not re.match(NAME, name):
        raise BadParameter(f"a specialist's name has {NAME_RULE}", param_hint="NAME")
    if not math.isfinite(minutes):
        raise BadParameter("it must be a number", param_hint="--minutes")
    if teacher_model and not teacher:
        raise BadParameter("it needs --teacher", param_hint="--teacher-model")
    if feedback and files:
        raise BadParameter("it takes no FILE; --add does", param_hint="--feedback")
    if not files and ((add and not feedback) or inputs or outputs or instructions or teacher):
        raise BadParameter("these options need one", param_hint="FILE")

    def read(progress: Progress, known: "TableJob | None" = None) -> "ExampleSet":
        assert files
        found = read_files(files, TableOptions(inputs or (), outputs or (), instructions), known)
        for note in found.notes:
            say(note)
        if not teacher:
            return found
        path, seconds = files[0].with_suffix(".labelled.jsonl"), LABELLING * 60 * minutes
        labelled = _label(found.examples, teacher, teacher_model, path, seconds, progress)
        return replace(found, examples=labelled)

    specialist = TaughtSpecialist(Home.find(home), tenant, name, overrides)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_bars() as progress:
            given = read(progress).examples if files and not add else []
            if given:
                split_turns(given)  # Too few are refused before anything is loaded.
            with specialist.teaching(deadline, progress) as run:
                if feedback:
                    _add_feedback(specialist, run)
                elif add:
                    found = read(progress, kept_examples(run).table_job)
                    addition = add_examples(run, run.own(found.examples), found.job)
                    _install_addition(specialist, run, addition)
                else:
                    taught = TaughtExamples(run.own(given)) if files else kept_examples(run)
                    _teach(specialist, run, taught, quick=quick)
    except* KeyboardInterrupt:
        raise GnusError("Interrupted. The same command goes on from the last checkpoint.") from None


def _teach(
    specialist: "TaughtSpecialist", run: "Teaching", taught: "TaughtExamples", *, quick: bool
) -> None:
    from gnusnode.teaching.examples.check import check
    from gnusnode.teaching.examples.tables.rows import mistyped
    from gnusnode.teaching.teach import teach

    training, held_back = taught.sides
    warnings = check(taught.given)
    for at, cause in mistyped(taught.table_job, taught.turns):
        warnings.append(f"{taught.turns[at].where}: {cause}")
    for warning in warnings:
        say(f"Warning: {warning}")
    say(f"Examples: {len(training)} to train on, and {len(held_back)} held back.")
    installed, commonest = None, 0.0
    for result in teach(run, taught, quick=quick):
        _show(result.stage, result.score, by=result.stage == "Before")
        if result.stage == "Commonest answer":
            commonest = result.score.right.value
        if result.version:
            _install(specialist, run, result.version)
            installed = result.score
    if installed is None:
        raise GnusError("Not installed: it is no better than what serves this job now.")
    _show("After", installed)
    if commonest and commonest >= min(SKEWED, installed.right.value):
        say(
            f"Warning: always giving the commonest answer gets {commonest:.0%} right, so this "
            "score says little. Add examples of the rarer answers."
        )
    if warnings:
        say("Mind the warnings above: a test on held-back examples cannot show what a file lacks.")


def _add_feedback(specialist: "TaughtSpecialist", run: "Teaching") -> None:
    from gnusnode.teaching.corrections import add_corrections, new_corrections
    from gnusnode.teaching.feedback_log import KeptReader

    reader = KeptReader()
    lines = kept_lines(specialist.home, specialist.tenant, specialist.overrides, reader)
    corrections = new_corrections(run, lines)
    for note in reader.notes():
        say(note)
    if not corrections.new:
        raise GnusError(f"Not installed: this node keeps no new correction for {run.name}.")
    _install_addition(specialist, run, add_corrections(run, corrections))


def _install_addition(specialist: "TaughtSpecialist", run: "Teaching", added: "Addition") -> None:
    _install(specialist, run, added.version)
    show_addition(added)


def show_addition(added: "Addition") -> None:
    replaced = f" Earlier answers replaced: {added.replaced}." if added.replaced else ""
    typer.echo(f"Added: {len(added.examples)}.{replaced} On the new and some earlier examples:")
    _show("Before", added.before)
    _show("After", added.after)
    for what, score in ("Examples", added.after), ("Rewordings of the new ones", added.reworded):
        if wrong := [result.example.where for result in score.results if not result.right]:
            say(
                f"Warning: {what} that it answers wrongly: {len(wrong)} of {len(score.results)}. "
                f"The first is {wrong[0]}. Add more like it."
            )


def _install(specialist: "TaughtSpecialist", run: "Teaching", version: "SpecialistVersion") -> None:
    specialist.install(run, version)
    card = version.card
    parts = ", with an adapter" if version.adapter else ""
    reach = "like the examples, and those " if card.families else ""
    typer.echo(
        f"Installed {card.name}, version {card.version}{parts}. "
        f"It answers requests {reach}whose `model` is {card.name}."
    )


def _show(label: str, score: "Evaluation", *, by: bool = False) -> None:
    from gnusnode.teaching.examples.report import headline
    from gnusnode.teaching.scoring import likeness

    line = f"{label + ':':7} {headline(score.right)}"
    if (share := likeness(score)) is not None:
        line += f", with {share:.0%} of the examples' wording"
    if by and score.results:
        line += f", by {', '.join(score.specialists()) or 'the bare model'}"
    typer.echo(escape_controls(line))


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
        say(note)
    return labelled.examples
