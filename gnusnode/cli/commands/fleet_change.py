"""The commands of `gnusnode fleet` that sign a new manifest."""

from typing import TYPE_CHECKING, Annotated

import typer

from gnusnode.cli.options import HomeOption, OperatorKeyOption
from gnusnode.constants import DEFAULT_TENANT
from gnusnode.home import Home

if TYPE_CHECKING:
    from pathlib import Path

    from gnusnode.cli.manifest_editor import ManifestEditor

PercentOption = Annotated[
    int | None, typer.Option(min=1, max=100, metavar="N", help="Only for this share of devices.")
]
LabelOption = Annotated[
    str | None, typer.Option(metavar="L", help="Only for the devices with this in node.labels.")
]


def set_(
    settings: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...")],
    operator_key: OperatorKeyOption = None,
    percent: PercentOption = None,
    label: LabelOption = None,
    home: HomeOption = None,
) -> None:
    """Change settings on every device that does not set them itself."""
    _editor(home, operator_key, percent, label).set(settings)


def unset(
    keys: Annotated[list[str], typer.Argument(metavar="KEY...")],
    operator_key: OperatorKeyOption = None,
    percent: PercentOption = None,
    label: LabelOption = None,
    home: HomeOption = None,
) -> None:
    """Take settings out of the manifest. `model.name` takes the model out."""
    _editor(home, operator_key, percent, label).unset(keys)


def model(
    name: Annotated[str, typer.Argument(metavar="NAME|FILE")],
    operator_key: OperatorKeyOption = None,
    percent: PercentOption = None,
    label: LabelOption = None,
    home: HomeOption = None,
) -> None:
    """Have the devices run a model, which they fetch from each other."""
    _editor(home, operator_key, percent, label).model(name)


def publish(
    specialist: Annotated[str, typer.Argument(help="One that this node serves, or a file of one.")],
    operator_key: OperatorKeyOption = None,
    percent: PercentOption = None,
    label: LabelOption = None,
    tenant: Annotated[str, typer.Option(help="Whose specialist.")] = DEFAULT_TENANT,
    remove: Annotated[bool, typer.Option("--remove", help="Take it off the devices.")] = False,
    home: HomeOption = None,
) -> None:
    """Give a specialist to every device that holds its tenant's key."""
    editor = _editor(home, operator_key, percent, label)
    (editor.withdraw if remove else editor.publish)(specialist, tenant)


def rollback(operator_key: OperatorKeyOption = None, home: HomeOption = None) -> None:
    """Undo the last change, with all of its stages. A second rollback undoes the first."""
    _editor(home, operator_key).roll_back()


def _editor(
    home: "Path | None", key: "Path | None", percent: int | None = None, label: str | None = None
) -> "ManifestEditor":
    from gnusnode.cli.manifest_editor import ManifestEditor
    from gnusnode.cli.operator import Operator

    return ManifestEditor(Operator(Home.find(home), key, to_change=True), percent, label)
