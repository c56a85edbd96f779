"""`gnusnode bench`: measure real nodes on a file of requests."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from gnusnode.cli.commands.train import require
from gnusnode.cli.options import with_flags
from gnusnode.cli.progress import progress_bars
from gnusnode.inference.model.settings import DEFAULT_MODEL

_ARMS = (
    "With commas: plain, stock, cold, warm, shadow, newcomer, clients, or split (uncached, "
    "stock, plain, rules, context, graph, heads and warm). Default: plain, cold and, if it can "
    "be, warm."
)


def bench(
    files: Annotated[
        list[Path] | None, Argument(help="JSON Lines of requests. Default: a built-in sample.")
    ] = None,
    warm: Annotated[
        list[Path] | None, Option(help="Other requests to learn from first. May be repeated.")
    ] = None,
    arms: Annotated[str | None, Option(help=_ARMS)] = None,
    runs: Annotated[int, Option(min=0, help="Runs of each arm; 0 only warms.")] = 3,
    limit: Annotated[int | None, Option(min=1, help="Measured requests of a family.")] = None,
    warm_limit: Annotated[int | None, Option(min=1, help="Warming requests of a family.")] = None,
    train_minutes: Annotated[
        float, Option(min=0, help="After warming, train and publish an MTP head for this long.")
    ] = 0,
    temperature: Annotated[float, Option(min=0, max=2, help="Each request has a seed.")] = 0.0,
    clients: Annotated[int, Option(min=2, max=64, help="For the `clients` arm.")] = 4,
    model: Annotated[
        str | None, Option(help=f"A name, folder or GGUF file. Default: {DEFAULT_MODEL}.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting for every node.")
    ] = None,
    snapshot: Annotated[
        Path | None, Option(help="Keep the warm home here, and add to it. Default: in the cache.")
    ] = None,
    against: Annotated[
        str | None, Option(metavar="URL|SOCKET", help="Also measure this OpenAI server.")
    ] = None,
    against_model: Annotated[
        str | None, Option(help="That server's model. Default: the first that it lists.")
    ] = None,
    json_file: Annotated[
        Path | None, Option("--json", help="Write every sample here as it comes, a line each.")
    ] = None,
    report: Annotated[
        bool, Option("--report", help="FILES were written by --json: only print their tables.")
    ] = False,
) -> None:
    """Measure speed, gain and accuracy on throwaway nodes. Your own node is not touched."""
    from gnusnode.cli.bench.arms import arm_names, external_arm
    from gnusnode.cli.bench.plan import BenchPlan
    from gnusnode.cli.bench.process import interrupt_on_sigterm
    from gnusnode.cli.bench.report import print_report
    from gnusnode.cli.bench.results import read_runs, tabulate
    from gnusnode.cli.bench.workload import BenchError, choose_cases
    from gnusnode.teaching.examples.client import ChatClient

    if report:
        if not files:
            raise BadParameter("name the files that --json wrote", param_hint="--report")
        print_report(read_runs(files))
        return
    if train_minutes:
        require("torch")
    measured, warming = choose_cases(files or (), warm or (), limit, warm_limit)
    usual = "plain,cold,warm" if warming or snapshot else "plain,cold"
    pairs = (each.partition("=") for each in with_flags(settings, {"model.name": model}))
    named = {key.strip(): value.strip() for key, _, value in pairs}.get("model.name")
    plan = BenchPlan(
        measured,
        warming,
        arm_names(usual if arms is None else arms),
        named or DEFAULT_MODEL,
        settings or (),
        runs=runs,
        temperature=temperature,
        clients=clients,
        snapshot=snapshot,
        json_file=json_file,
        train_minutes=train_minutes,
    )
    interrupt_on_sigterm()
    finished = []
    try:
        with ExitStack() as stack:
            progress = stack.enter_context(progress_bars())
            external = []
            if against:
                client = ChatClient(against, os.getenv("RIVAL_API_KEY"), retries=0)
                stack.callback(client.close)
                external.append(external_arm(client, against_model, warming, progress))
            for run in plan.execute(external, progress):
                finished.append(run)
    finally:
        if finished:  # after an interruption too: the runs took long
            print_report(finished)
    if finished and not tabulate(finished):
        raise BenchError("No request was answered in every run, so nothing was compared.")
