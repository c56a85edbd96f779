"""`gnusnode train`: distil heads from the node's model, list them, and publish them."""

import json
import math
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from gnusnode.base.constants import DEFAULT_TENANT, MB, ROLES
from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.cli.client import NoNode, call, get, upload
from gnusnode.cli.options import HomeOption, JsonOption, SetOption, TenantOption
from gnusnode.cli.progress import progress_bars
from gnusnode.cli.terminal import columns

if TYPE_CHECKING:
    from gnusnode.node.config import Config
    from gnusnode.teaching.heads.distil import TrainingResult
    from gnusnode.teaching.heads.run import TrainingRun

T = TypeVar("T", bound=str)

app = typer.Typer(invoke_without_command=True)


@app.callback()
def train(
    context: typer.Context,
    requests: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Learn from these requests, one JSON body a line."),
    ] = None,
    traffic: Annotated[
        bool, typer.Option("--traffic", help="Learn from the running node's recent answers.")
    ] = False,
    drafter: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Train only these. Default: all three.")
    ] = None,
    role: Annotated[
        str | None, typer.Option(metavar="NAME", help="Train for this role alone, such as code.")
    ] = None,
    minutes: Annotated[float, typer.Option(min=0.05, help="The whole time budget.")] = 25,
    to_peers: Annotated[
        bool,
        typer.Option("--publish", help="Offer each head to the fleet, as `train publish` does."),
    ] = False,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Distil the neural drafters from the node's model; by default, on built-in requests."""
    began = time.monotonic()
    if command := context.invoked_subcommand:
        if home or tenant != DEFAULT_TENANT:  # Else it would act on another's heads.
            raise GnusError(f"Put --home and --tenant after `{command}`.")
        return
    if requests and traffic:
        raise GnusError("Choose one of --requests and --traffic.")
    if not math.isfinite(minutes):
        raise GnusError(f"--minutes must be a number; not {minutes}.")
    require("torch")
    from gnusnode.inference.drafters.heads.file_format import KINDS
    from gnusnode.inference.drafters.heads.recent_answers import RecordedAnswer
    from gnusnode.node.config import load_config

    place = Home.find(home)
    config = load_config(place, overrides or ())
    for_role = _one_of(role, ROLES, "--role") if role else None
    drafters = [_one_of(name, KINDS, "--drafter") for name in drafter or KINDS]
    if to_peers:  # It fails now, and not after the training, where nothing can be published.
        call(place, "heads/audience", {"tenant": tenant})
    answers = served = None
    if traffic:
        recent_answers = call(place, "heads/journal", {"tenant": tenant, "role": role})
        answers = [RecordedAnswer.from_json(each) for each in recent_answers["answers"]]
        served = recent_answers["model"]
    else:
        with suppress(NoNode):
            served = get(place, "/gnus/v1/status")["profile"]["fingerprint"]
    from gnusnode.teaching.heads.run import TrainingRun

    sources = requests or (), answers, served
    training_run = TrainingRun(tenant, for_role, drafters, began, 60 * minutes, *sources)
    loaded = dict(_run(place, config, training_run))
    if to_peers:
        # Under a name that it did not load, the node may hold another head, which is private.
        publish([name for name in loaded if loaded[name]], tenant, home)
        if missing := [name for name in loaded if not loaded[name]]:
            raise GnusError(f"Not published, as the node did not load it: {', '.join(missing)}.")


@app.command("list")
def list_heads(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show the running node's heads, and the files that it refused."""
    _show(call(Home.find(home), "heads/list"), as_json)


@app.command()
def reload(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Have the running node read its heads again, after you have added or deleted a file."""
    _show(call(Home.find(home), "heads/reload"), as_json)


@app.command()
def publish(
    heads: Annotated[list[str], typer.Argument(help="Names, as `gnusnode train list` has them.")],
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
) -> None:
    """Offer heads to the tenant's peers. A head can give away the text that it was trained on."""
    for name in heads:
        reply = call(Home.find(home), "heads/publish", {"tenant": tenant, "name": name})
        typer.echo(f"Published {name} ({reply['hash'][:12]}) to {reply['audience']}.")


def require(*packages: str) -> None:
    """Serving needs none of the packages that training does, so they may be missing."""
    if missing := [name for name in packages if find_spec(name) is None]:
        raise GnusError(
            f"Training needs {', '.join(missing)}. In gnusnode's source folder, run "
            f"`deploy/install-training.sh {shlex.quote(sys.executable)}`. It takes torch's CPU "
            "build unless this machine has an NVIDIA GPU."
        )


def _run(home: Home, config: "Config", training_run: "TrainingRun") -> Iterator[tuple[str, bool]]:
    """The name of each head that is installed, and whether the running node has loaded it."""
    from gnusnode.node.node import open_scratch_node
    from gnusnode.teaching.heads.run import TrainingSettings, train

    settings = TrainingSettings(config.model, config.api, config.heads, config.tenants)
    try:
        with progress_bars() as progress:
            for result in train(home, settings, training_run, open_scratch_node, progress):
                typer.echo(_describe(result))
                if result.installed:
                    yield result.head_key.name, _give_to_node(home, result)
    except* KeyboardInterrupt:
        raise GnusError("Interrupted. The same command goes on from the last checkpoint.") from None


def _give_to_node(home: Home, result: "TrainingResult") -> bool:
    """The system service has a home of its own. No trouble with the node may end the training."""
    try:
        upload(home, "heads/import", {"tenant": result.head_key.tenant}, BytesIO(result.data))
    except NoNode:
        return False
    except GnusError as error:
        typer.echo(f"The running node has not loaded it. {error}", err=True)
        return False
    return True


def _one_of(given: str, known: tuple[T, ...], option: str) -> T:
    for name in known:
        if name == given:
            return name
    raise GnusError(f"{option} must be one of {', '.join(known)}; not {given}.")


def _describe(result: "TrainingResult") -> str:
    score = result.score
    if result.installed and result.incumbent:
        outcome = f"Installed. The head in use got {result.incumbent.first:.0%}."
    elif result.installed:
        outcome = "Installed."
    elif result.incumbent:
        outcome = f"Dropped: it does not beat the head in use ({result.incumbent.first:.0%})."
    else:
        outcome = "Dropped: it adds too little to what lookups guess."
    if result.cut_short:
        outcome += " Its time ran out early: more --minutes would make it better."
    elif not result.installed:
        outcome += " More requests would make it better."
    return (
        f"{result.head_key.name}: {result.steps} steps on {result.trained_on} tokens. "
        f"On {score.positions} held back, its first guess is right {score.first:.0%} of the time, "
        f"and one of two {score.either:.0%}. {outcome}"
    )


def _show(state: dict[str, Any], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(state, indent=2))
        return
    rows = [("Tenant", "Head", "MB", "Hash", "Offered")]
    for head in state["heads"]:
        size, offered = f"{head['bytes'] / MB:.1f}", "yes" if head["offered"] else "no"
        rows.append((head["tenant"], head["name"], size, head["hash"][:12], offered))
    if state.get("shipped"):
        typer.echo("The model's shipped MTP head is loaded.")
    none = "No heads of this node's own" if state.get("shipped") else "No heads"
    typer.echo(columns(rows) if state["heads"] else f"{none}. `gnusnode train` makes some.")
    for path, cause in state["refused"].items():
        typer.echo(f"{path} is refused: {cause}.")
