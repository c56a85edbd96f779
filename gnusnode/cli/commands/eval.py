"""`gnusnode eval`: how often the answers are right, and where they are wrong."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.cli import client
from gnusnode.cli.commands.specialist import read_job, served_cards
from gnusnode.cli.options import (
    HomeOption,
    InputOption,
    InstructionsOption,
    JsonOption,
    OutputOption,
    SetOption,
    with_flags,
)
from gnusnode.cli.progress import progress_bars
from gnusnode.cli.terminal import escape_controls
from gnusnode.inference.api.http.unix_socket import address_of
from gnusnode.inference.model.progress import Progress

if TYPE_CHECKING:
    from gnusnode.teaching.examples.tables.table_job import TableJob


def evaluate(
    files: Annotated[list[Path], Argument(help="Tables, or chat requests with their answers.")],
    model: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Load this model, folder or GGUF file. With --against, that server's model.",
        ),
    ] = None,
    against: Annotated[
        str | None,
        Option(metavar="URL|SOCKET", help="Ask this OpenAI server, with the key in RIVAL_API_KEY."),
    ] = None,
    specialist: Annotated[
        str | None, Option(metavar="NAME", help="Have this specialist answer every request.")
    ] = None,
    bare: Annotated[bool, Option("--bare", help="Ask the model without specialists.")] = False,
    tenant: Annotated[str | None, Option(metavar="NAME", help="Ask as this tenant.")] = None,
    limit: Annotated[int | None, Option(min=1, help="The first N of each family.")] = None,
    clients: Annotated[int, Option(min=1, max=32, help="Requests in flight at once.")] = 1,
    min_right: Annotated[
        float | None, Option(metavar="SHARE", help="Exit 1 if fewer are right, such as 0.9.")
    ] = None,
    inputs: InputOption = None,
    outputs: OutputOption = None,
    instructions: InstructionsOption = None,
    settings: SetOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure how often the running node, a model or another server gives the right answer."""
    import trio

    from gnusnode.cli.bench.process import interrupt_on_sigterm
    from gnusnode.teaching.examples import evaluation, report
    from gnusnode.teaching.examples.asking import ask_all
    from gnusnode.teaching.examples.client import ChatClient, ServerAsker
    from gnusnode.teaching.examples.example import first_of_each
    from gnusnode.teaching.examples.files import read_files
    from gnusnode.teaching.examples.tables.table_job import TableJob, TableOptions

    loads_model = model is not None and against is None
    if settings and not loads_model:
        raise BadParameter("it applies only to a model that --model loads", param_hint="--set")
    settings = with_flags(settings, {"model.name": model})
    if specialist and (bare or loads_model):
        raise BadParameter("it needs a running node, and no --bare", param_hint="--specialist")
    if min_right is not None and not 0 <= min_right <= 1:
        raise BadParameter("it must be from 0 to 1, such as 0.9", param_hint="--min-right")

    def taught_job() -> TableJob | None:
        if specialist and against:
            raise GnusError("A table is read by the specialist's job, so leave out --against.")
        if not specialist:
            return None
        job, _, _ = read_job(Home.find(home), tenant or DEFAULT_TENANT, specialist)
        return TableJob(job.instructions, job.schema)

    options = TableOptions(inputs or (), outputs or (), instructions)
    read = read_files(files, options, taught_job, widen=False)
    for note in read.notes:
        print(escape_controls(note), file=sys.stderr)
    labelled = [example for example in read.examples if example.is_labelled]
    unlabelled = [example for example in read.examples if not example.is_labelled]
    if not labelled:
        raise GnusError(
            "No line has an answer. End `messages` with the assistant's, or add `answer`."
        )
    if skipped := len(unlabelled):
        print(f"Lines left out for having no answer: {skipped}.", file=sys.stderr)

    interrupt_on_sigterm()
    with ExitStack() as stack:
        progress = stack.enter_context(progress_bars())
        if against:
            address, key = against, os.getenv("RIVAL_API_KEY")
        elif model:
            address, key = stack.enter_context(_own_node(model, settings, progress)), None
        else:
            address, key = stack.enter_context(_running_node(home)), os.getenv("GNUS_API_KEY")
        server = stack.enter_context(closing(ChatClient(address, key)))
        given = {"learn": False, "specialist": False if bare else specialist, "tenant": tenant}
        gnus = {name: value for name, value in given.items() if value is not None}
        ask = ServerAsker(server, model if against else None, gnus)
        if specialist and not ask.is_node:
            raise GnusError(f"{address} is not a gnusnode, so it has no specialists.")
        examples = first_of_each(labelled, limit)
        if not any(each.startswith("model.temperature") for each in settings):
            examples = [example.greedy_by_default() for example in examples]
        stage = escape_controls(f"Asking {ask.model or address}")
        results = trio.run(
            partial(evaluation.evaluate, ask, examples, progress, stage=stage, clients=clients)
        )
        none_fits = None
        if read.job and unlabelled and not limit and results.surer_half().total:
            others = trio.run(ask_all, ask, unlabelled, progress, "Asking the rest", clients)
            none_fits = results.with_none_fitting(others)
    if all(result.reply.refusal for result in results.results):
        first = results.results[0]
        refusal = escape_controls(f"{first.example.where}: {first.reply.refusal}")
        raise GnusError(f"Every request was refused. {refusal}")
    for note in ask.notes:
        print(note, file=sys.stderr)
    if as_json:
        print(
            json.dumps(
                {"model": ask.model, "skipped": skipped} | report.as_json(results, none_fits)
            )
        )
    else:
        print(escape_controls(report.as_text(results, none_fits)))
    if read.job and not (specialist or bare or model or against or results.specialists()):
        _name_fitting(Home.find(home), tenant or DEFAULT_TENANT, read.job)
    if outages := results.outages:
        raise GnusError(
            f"The server failed on {len(outages)} of {len(examples)} requests, so the figures "
            f"leave those out. The first: {escape_controls(outages[0])}"
        )
    if min_right is not None and results.right.value < min_right:
        raise GnusError(f"{results.right.value:.1%} are right, under --min-right {min_right:g}.")


def _name_fitting(home: Home, tenant: str, guessed: "TableJob") -> None:
    """A table's job is guessed from its cells, so it seldom matches the one that was taught."""
    from gnusnode.teaching.examples.tables.table_job import TableJob

    columns = {name.casefold() for name in guessed.outputs}
    with suppress(GnusError):  # A client that may ask need not be the node's operator.
        for card in served_cards(home, tenant, ()):
            fields = TableJob(None, card.job.schema).outputs if card.job else {}
            if columns & {name.casefold() for name in fields}:
                print(
                    f"The bare model answered. To test {card.name}, which was taught such "
                    f"columns, add --specialist {card.name}.",
                    file=sys.stderr,
                )


@contextmanager
def _running_node(given: Path | None) -> Iterator[str]:
    home = Home.find(given)
    try:
        client.get(home, "/v1/models")
    except client.NoNode as error:
        raise GnusError(f"{error} Or give --model NAME, or --against URL.") from None
    with address_of(client.find_socket(home)) as address:
        yield address


@contextmanager
def _own_node(model: str, settings: Sequence[str], progress: Progress) -> Iterator[str]:
    from tempfile import TemporaryDirectory

    from gnusnode.cli.bench.process import serving_node
    from gnusnode.inference.model.files import cache

    cache.resolve(model, progress)  # here, so that a download shows its progress
    progress("Loading the model", 0, 1)
    with (
        TemporaryDirectory(prefix="gnus-") as folder,
        serving_node(Path(folder), model, settings) as node,
    ):
        yield node.client.address
