"""`gnusnode reset`: make a home fit for a disk image."""

import os
from pathlib import Path

import typer

from gnusnode.base.errors import SettingError, explained
from gnusnode.base.home import Home
from gnusnode.cli.client import SYSTEM_HOME, refuse_beside_service
from gnusnode.cli.options import HomeOption

# What belongs to one device. The next start makes each anew.
PER_DEVICE = (
    "identity.json",
    "identity.former.json",
    "sequence.json",
    "traffic.json",
    "reputation.json",
)
MEASUREMENTS = ("costs.json", "kernels.json")


def reset(home: HomeOption = None) -> None:
    """Remove the node's identity and measurements, so that copies of its disk each make their own.

    Settings, keys, the model, specialists and the graph stay. Stop the node first.
    """
    from gnusnode.node.config import load_config

    found = Home.find(home)
    refuse_beside_service(found, f"For the system service, stop it and give --home {SYSTEM_HOME}")
    found.require()
    with found.lock():
        config = load_config(found)
        _refuse_operator_key(found, config.swarm.key_file)
        # A home of release 0.1.0 knows its model only by its measurements.
        measured = MEASUREMENTS if (found.path / "model.json").exists() else ()
        for path in (found.path / each for each in (*PER_DEVICE, *measured)):
            with explained(f"Cannot remove {path}"):
                path.unlink(missing_ok=True)
    typer.echo(f"{found.path} gets a new identity at its next start. Copy the disk before that.")
    if name := config.node.name:
        typer.echo(f"Every copy will be named {name}. Unset node.name to use their host names.")
    if any(found.path.glob("feedback/*/*")):
        typer.echo("The home holds feedback, which every copy will have: see `gnusnode feedback`.")
    if any(found.path.glob("specialists/*/*.taught")):
        typer.echo(
            "Every copy will have the examples in specialists/*/*.taught. Serving needs none."
        )


def _refuse_operator_key(home: Home, swarm_key: Path | None) -> None:
    """It looks where `swarm init` writes that key."""
    for key_file in filter(None, (home.path / "swarm.key", swarm_key)):
        operator_key = key_file.with_suffix(".operator.key")
        if os.path.lexists(operator_key):
            raise SettingError(
                f"Move {operator_key} off this device first. Every copy of the disk would have "
                "the key that commands the fleet."
            )
