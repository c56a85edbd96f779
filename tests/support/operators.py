"""A fleet of real daemons, and its operator's commands."""

import json
from contextlib import ExitStack

from typer.testing import CliRunner

from gnusnode.cli.app import app
from tests.support.daemons import LOOPBACK, Daemon, eventually


def run(*arguments):
    """A command in this process, which starts faster. Raises what the command raises."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


class Fleet(ExitStack):
    """Its devices are stopped when the `with` block ends."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.operator_key = folder, folder / "swarm.operator.key"
        run("swarm", "init", "--key-file", folder / "swarm.key")

    def start(self, name, *through, settings=None, listen=LOOPBACK, new=False, wait=True):
        """A `new` device names no model, has none in its cache, and cannot reach the hub."""
        usual = {"model.name": None if new else "none", "node.name": name}
        usual["swarm.key_file"] = self.folder / "swarm.key"
        flags = [f"--bootstrap={each.address}" for each in through]
        flags += [f"--listen={listen}"] if listen else []
        env = {"GNUSNODE_CACHE": str(self.folder / f"{name}.cache"), "HF_HUB_OFFLINE": "1"}
        device = Daemon(
            self.folder / name, usual | (settings or {}), *flags, env=env if new else {}
        )
        device.start(wait=False)
        self.callback(device.stop)
        return device.wait() if wait else device

    def order(self, device, *arguments):
        signed = "--home", device.home, "--operator-key", self.operator_key
        return run("fleet", *arguments, *signed).stdout


def setting(device, key):
    return json.loads(run("config", "--home", device.home, "--json").stdout)[key]


def rollouts(device):
    """Each online device's place in the rollout, by name."""
    listed = device.http.get("/gnus/v1/fleet?fresh").json()["devices"]
    return {each["name"]: each["rollout"] for each in listed if each["online"]}


def all_reach(device, number, count, seconds=60):
    def reached():
        states = [(each["state"], each["number"]) for each in rollouts(device).values() if each]
        return states == [("current", number)] * count

    eventually(reached, seconds)
