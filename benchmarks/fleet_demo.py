"""`python -m benchmarks.fleet_demo`: a fleet is taught, corrected, and rolled back.

Real daemons on loopback, and the operator's real commands. It fails if any step has no effect.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from gnusnode.base.errors import GnusError
from gnusnode.cli.bench.process import serving_node
from gnusnode.cli.bench.temp_nodes import LOOPBACK
from gnusnode.cli.bench.workload import BenchError
from gnusnode.inference.model.settings import DEFAULT_MODEL
from gnusnode.teaching.examples.client import ChatClient

TICKETS = Path(__file__).parents[1] / "examples/tickets.csv"
TILLS = "till-1", "till-2", "till-3"
ROLLOUT_S = 180
# The file suggests the delivery team, and the shop wants another.
MESSAGE, TEAM = "The courier left my parcel out in the rain", "returns"


class Shop(ExitStack):
    """An office that runs no model, and its tills. They stop when the `with` block ends."""

    def __init__(self, folder: Path, model: str, settings: Sequence[str] = ()) -> None:
        super().__init__()
        self.folder, self._model = folder, model
        self.tills: dict[str, ChatClient] = {}
        self._settings = [f"swarm.key_file={folder}/swarm.key", "model.threads=1", *settings]

    def open(self, tills: Sequence[str]) -> None:
        self.command("swarm", "init", "--key-file", "swarm.key", quiet=True)
        self.office = self._start("office", "none", [])
        address = self.office.get("/gnus/v1/status")["addresses"][0]
        flags = ["--bootstrap", address, "--set", "tenants.default.keep_feedback=true"]
        for name in tills:
            self.tills[name] = self._start(name, self._model, flags)
        self.await_manifest(None)

    def command(self, *arguments: str, quiet: bool = False) -> None:
        if not quiet:
            print(f"\n$ gnusnode {shlex.join(arguments)}", flush=True)
        whole = [sys.executable, "-m", "gnusnode", *arguments, "--home", "office"]
        output = subprocess.DEVNULL if quiet else None
        if subprocess.run(whole, cwd=self.folder, stdout=output, check=False).returncode:
            raise BenchError(f"`gnusnode {arguments[0]}` failed.")

    def order(self, *arguments: str) -> None:
        self.command("fleet", *arguments, "--operator-key", "swarm.operator.key")

    def await_manifest(self, number: int | None) -> None:
        def everywhere() -> bool:
            devices = self.office.get("/gnus/v1/fleet?fresh")["devices"]
            numbers = [each["manifest"] or None for each in devices if each["online"]]
            return numbers == [number] * (1 + len(self.tills))

        _wait_for(everywhere, f"Not every till has reported manifest {number}.")

    def _start(self, name: str, model: str, flags: list[str]) -> ChatClient:
        settings, flags = [*self._settings, f"node.name={name}"], [*flags, "--listen", LOOPBACK]
        return self.enter_context(serving_node(self.folder / name, model, settings, flags)).client


def demonstrate(model: str = DEFAULT_MODEL, settings: Sequence[str] = ()) -> None:
    print(f"{len(TILLS)} tills run {model}, and an office runs no model.", flush=True)
    request = {"model": "tickets", "messages": [{"role": "user", "content": MESSAGE}]}
    with (
        tempfile.TemporaryDirectory(prefix="gnus-") as folder,
        Shop(Path(folder), model, settings) as shop,
    ):

        def corrected(manifest: int) -> int:
            """How many tills give the shop's answer, once they all have the manifest."""
            shop.await_manifest(manifest)
            replies = [till.ask(request | {"temperature": 0}) for till in shop.tills.values()]
            teams = [json.loads(each.text)["team"] for each in replies]
            print(f"\nThe tills send {MESSAGE!r} to: {', '.join(teams)}.", flush=True)
            return teams.count(TEAM)

        shop.open(TILLS)
        shop.command("teach", "tickets", str(TICKETS), "--quick")
        shop.order("publish", "tickets")
        _expect(corrected(1) == 0, "The tills gave the shop's answer before they were told it.")

        print(f"{TILLS[0]}'s application posts a correction: {TEAM}.", flush=True)
        shop.tills[TILLS[0]].post("/v1/feedback", {"request": request, "answer": {"team": TEAM}})
        shop.order("teach", "tickets", "--percent", "10", "--yes")
        _expect(corrected(2) == 1, "A tenth of the tills, rounded up, should be one.")
        shop.order("publish", "tickets")
        _expect(corrected(3) == len(TILLS), "Every till should now answer rightly.")
        shop.command("fleet", "status")

        shop.order("rollback")
        _expect(corrected(4) == 0, "The rollback did not reach every till.")


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise BenchError(otherwise)


def _wait_for(condition: Callable[[], bool], otherwise: str) -> None:
    deadline = time.monotonic() + ROLLOUT_S
    while not condition():
        _expect(time.monotonic() < deadline, otherwise)
        time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    try:
        demonstrate(options.model, options.set)
    except GnusError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
