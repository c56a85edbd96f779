"""`gnusnode apply`: a specialist answers every row of a table."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home, refuse_to_replace
from gnusnode.cli import client
from gnusnode.cli.commands.specialist import read_job
from gnusnode.cli.options import HomeOption, InputOption, SetOption, TenantOption
from gnusnode.cli.progress import progress_bars
from gnusnode.cli.terminal import count, escape_controls
from gnusnode.inference.api.http.unix_socket import address_of

if TYPE_CHECKING:
    from gnusnode.teaching.examples.asking import Ask, ChatReply
    from gnusnode.teaching.examples.example import Example
    from gnusnode.teaching.examples.tables.applying import Application


def apply(
    name: Annotated[str, Argument(help="The specialist.")],
    file: Annotated[Path, Argument(help="A table: CSV, TSV, xlsx, JSON Lines or a JSON array.")],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Its suffix sets the form. Default: FILE.answered.SUFFIX."),
    ] = None,
    inputs: InputOption = None,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Write a table again, with a specialist's answer to each row. A run that stopped goes on."""
    import trio

    from gnusnode.cli.bench.process import interrupt_on_sigterm
    from gnusnode.teaching.examples.files import open_table
    from gnusnode.teaching.examples.tables.applying import (
        Application,
        open_journal,
        written_columns,
    )
    from gnusnode.teaching.examples.tables.table_job import TableJob, TableOptions, input_columns

    place, table = Home.find(home), open_table(file)
    out, journal_path = _destination(file, out)
    taught, version, digest = read_job(place, tenant, name, overrides)
    job = TableJob(taught.instructions, taught.schema)
    columns = input_columns(table, TableOptions(inputs or ()), job)
    written = written_columns(job, calls_tools=bool(taught.tools))
    refuse_to_replace(out, unless=lambda path: _has_columns(path, written))
    for note in f"Input: {', '.join(columns.values())}.", *table.notes:
        _say(note)
    interrupt_on_sigterm()
    try:
        with open_journal(journal_path, digest) as journal:
            work = Application(table, columns, name, version, job, bool(taught.tools), journal)
            total, answered = work.count()
            if not total:
                journal_path.unlink()
                raise GnusError(f"{file} has no row with an input.")
            if answered:
                _say(f"Going on: {answered:,} of {count(total, 'row')} have their answers.")
            if answered < total:
                trio.run(_ask, work, total, place, tenant, overrides)
            failures = work.write(out, _say)
    except* KeyboardInterrupt:
        _say("Interrupted. The same command goes on from here.")
        raise KeyboardInterrupt from None
    if failures:
        raise GnusError(
            f"Wrote {out}, with no answer to {failures:,} of {count(total, 'row')}. "
            "The same command asks only for those."
        )
    journal_path.unlink()
    print(escape_controls(f"Wrote {out}: {count(total, 'row')} answered by {name} v{version}."))


def _destination(file: Path, given: Path | None) -> tuple[Path, Path]:
    """The table to write, and its journal."""
    from gnusnode.teaching.examples.tables.table import OTHER_SPREADSHEETS

    out = given or file.with_stem(f"{file.stem}.answered")
    if out.suffix.lower() in (".xlsm", *OTHER_SPREADSHEETS):
        raise GnusError(f"Cannot write {out}. Give --out a name that ends in .xlsx or .csv.")
    if out.exists() and not out.is_file():
        raise GnusError(f"{out} is not a plain file. Give --out the name of one.")
    if out.exists() and out.samefile(file):
        raise GnusError(f"{out} is the input. Give --out another name.")
    journal = out.with_name(f".{out.name}.journal")
    if out.exists() and not given and not journal.exists():  # It may hold a person's corrections.
        raise GnusError(f"{out} exists. To replace it, name it with --out.")
    return out, journal


def _has_columns(path: Path, names: list[str]) -> bool:
    from gnusnode.teaching.examples.files import open_table

    try:
        return all(map(open_table(path).find, names))
    except GnusError:
        return False


async def _ask(
    work: "Application", total: int, home: Home, tenant: str, overrides: client.Overrides
) -> None:
    async with _asker(home, tenant, overrides) as (ask, slots):
        with progress_bars() as progress:
            await work.ask(ask, slots, total, progress)


@asynccontextmanager
async def _asker(
    home: Home, tenant: str, overrides: client.Overrides
) -> AsyncIterator[tuple["Ask", int]]:
    """The daemon, or the model itself if none runs; and how many rows keep it busy."""
    try:
        settings = client.call(home, "config")
    except client.NoNode:
        from gnusnode.cli import offline

        async with offline.asker(home, overrides or (), tenant) as local:
            yield local
        return
    from gnusnode.teaching.examples.client import ChatClient, ServerAsker

    with (
        address_of(client.find_socket(home)) as address,
        closing(ChatClient(address, os.getenv("GNUS_API_KEY"))) as server,
    ):
        daemon = ServerAsker(server, gnus={"tenant": tenant})

        async def ask(example: "Example") -> "ChatReply":
            reply = await daemon(example)
            if daemon.has_given_up and reply.outage:
                raise GnusError(f"{reply.outage} The same command goes on from here.")
            return reply

        # A row that waits in the queue takes a slot as soon as it is free.
        yield ask, settings["engine.slots"]["value"] + min(settings["engine.queue"]["value"], 2)


def _say(text: str) -> None:
    print(escape_controls(text), file=sys.stderr)
