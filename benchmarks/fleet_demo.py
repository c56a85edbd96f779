"""`python -m benchmarks.fleet_demo`: a fleet answers wrongly, is corrected, and is taught.

Real daemons on loopback, and the operator's real commands. It fails if any step has no effect.
"""

import argparse
import itertools
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from gnusnode.base.constants import Json
from gnusnode.base.errors import GnusError
from gnusnode.cli.bench.process import serving_node
from gnusnode.cli.bench.temp_nodes import LOOPBACK
from gnusnode.cli.bench.workload import BenchError
from gnusnode.inference.model.settings import AUTO
from gnusnode.teaching.examples.client import ChatClient

MODEL = "smollm2-135m"  # the quickest to teach
MINUTES = 3.0
TILLS = "till-1", "till-2", "till-3", "till-4"
ROLLOUT_S = 180
RIGHT = 0.9  # of the new questions, once taught

INSTRUCTIONS = "Send the customer to a desk: north, middle or south. Answer with one word."
DESKS = {
    "north": ("I want to return this {}.", "Can I get my money back for the {}?"),
    "middle": ("My {} is broken.", "Could somebody repair the {}?"),
    "south": ("How much is that {}?", "What is the price of a new {}?"),
}
SEEN = "kettle lamp drill radio toaster chair clock fan printer heater camera blender"
UNSEEN = "bicycle microwave"


def cases(goods: str) -> list[tuple[Json, str]]:
    """Requests, each with its right answer."""
    return [
        (_request(wording.format(item)), desk)
        for item in goods.split()
        for desk, wordings in DESKS.items()
        for wording in wordings
    ]


def _request(question: str) -> Json:
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]
    return {"messages": messages, "temperature": 0, "max_tokens": 6}


class Shop(ExitStack):
    """An office and its tills, which stop when the `with` block ends."""

    def __init__(self, folder: Path, settings: Sequence[str]) -> None:
        super().__init__()
        self.folder = folder
        self.tills: dict[str, ChatClient] = {}
        self._stops: dict[str, ExitStack] = {}
        self._settings = [f"swarm.key_file={folder}/swarm.key", "model.threads=1", *settings]
        self.command("swarm", "init", "--key-file", "swarm.key", quiet=True)
        self.office = self._start("office", MODEL, [])

    def switch_on(self, till: str) -> None:
        address = self.office.get("/gnus/v1/status")["addresses"][0]
        flags = ["--bootstrap", address, "--set", "tenants.default.keep_feedback=true"]
        self.tills[till] = self._start(till, AUTO, flags)

    def switch_off(self, till: str) -> None:
        del self.tills[till]
        self._stops[till].close()

    def command(self, *arguments: str, quiet: bool = False) -> None:
        if not quiet:
            print(f"\n$ gnusnode {shlex.join(arguments)}", flush=True)
        whole = [sys.executable, "-m", "gnusnode", *arguments, "--home", "office"]
        output = subprocess.DEVNULL if quiet else None
        if subprocess.run(whole, cwd=self.folder, stdout=output, check=False).returncode:
            raise BenchError(f"`gnusnode {arguments[0]}` failed.")

    def order(self, *arguments: str) -> None:
        self.command("fleet", *arguments, "--operator-key", "swarm.operator.key")

    def await_manifest(self, number: int) -> None:
        def everywhere() -> bool:
            devices = self.office.get("/gnus/v1/fleet")["devices"]
            numbers = [each["manifest"] for each in devices if each["online"]]
            return numbers == [number] * (1 + len(self.tills))

        _wait_for(everywhere, f"Manifest {number} did not reach every till.")

    def taught(self) -> list[str]:
        """Ask each till questions that nobody corrected. Returns those that answer rightly."""
        questions, passed = cases(UNSEEN), []
        for name, till in sorted(self.tills.items()):
            right = sum(till.ask(request).text.strip() == desk for request, desk in questions)
            print(
                f"  {name} answers {right} of {len(questions)} new questions rightly.", flush=True
            )
            passed += [name] * (right >= RIGHT * len(questions))
        return passed

    def _start(self, name: str, model: str, flags: list[str]) -> ChatClient:
        settings, flags = [*self._settings, f"node.name={name}"], [*flags, "--listen", LOOPBACK]
        stop = self._stops[name] = self.enter_context(ExitStack())
        return stop.enter_context(serving_node(self.folder / name, model, settings, flags)).client


def demonstrate(settings: Sequence[str] = (), minutes: float = MINUTES) -> None:
    print(
        f"An office and {len(TILLS)} tills run {MODEL}. They are told: {INSTRUCTIONS}", flush=True
    )
    with (
        tempfile.TemporaryDirectory(prefix="gnus-") as folder,
        Shop(Path(folder), settings) as shop,
    ):
        shop.order("model", MODEL)
        for name in TILLS:
            shop.switch_on(name)
        _expect(not shop.taught(), "The tills knew the desks before they were taught.")

        corrections = cases(SEEN)
        print(f"\nThe tills' applications post {len(corrections)} corrections.", flush=True)
        for (request, desk), till in zip(corrections, itertools.cycle(shop.tills.values())):
            till.post("/v1/feedback", {"request": request, "answer": desk})
        shop.order("examples", "desks.jsonl")
        print(f"\n{TILLS[-1]} is switched off.", flush=True)
        shop.switch_off(TILLS[-1])
        shop.command("teach", "desks", "desks.jsonl", "--minutes", f"{minutes:g}")

        shop.order("publish", "desks", "--percent", "10")
        shop.await_manifest(2)
        _expect(len(shop.taught()) == 1, "A tenth of the tills, rounded up, should be one.")
        shop.order("publish", "desks")
        print(f"\n{TILLS[-1]} is switched on again.", flush=True)
        shop.switch_on(TILLS[-1])
        shop.await_manifest(3)
        _expect(shop.taught() == list(TILLS), "Every till should now answer rightly.")
        shop.command("fleet", "status")

        shop.order("rollback")
        shop.await_manifest(4)
        _expect(not shop.taught(), "The rollback did not reach every till.")
        shop.command("fleet", "history")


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
    parser.add_argument("--minutes", type=float, default=MINUTES, help="the most for teaching")
    options = parser.parse_args()
    try:
        demonstrate(options.set, options.minutes)
    except GnusError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
