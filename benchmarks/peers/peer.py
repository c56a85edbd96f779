"""Another server, and the choice of its flags for each family."""

import json
import math
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gnusnode.cli.bench.arms import Arm, ArmServer, adapted, warm_up
from gnusnode.cli.bench.plan import BenchRunner
from gnusnode.cli.bench.process import serving
from gnusnode.inference.model.progress import Progress, unreported
from gnusnode.teaching.examples.example import Example, by_family, first_of_each

TRIES = 3  # requests of a family for each candidate of a search


@dataclass(frozen=True)
class Peer:
    name: str
    command: Callable[[Path, list[str]], list[str]]  # from a socket and flags
    candidates: Sequence[str]  # sets of flags. A family that `best` lacks gets the first
    best: Mapping[str, str]  # what searches have found, by family
    learns_with: str | None = None  # a part of the flags that make it worth warming

    def arms(self, flags: Mapping[str, str], warm: Sequence[Example]) -> list[Arm]:
        """One for each set of flags, which is asked the families that have that set."""
        families: dict[str, set[str]] = {}
        for family, chosen in flags.items():
            families.setdefault(chosen, set()).add(family)
        return [self._arm(chosen, theirs, warm) for chosen, theirs in families.items()]

    def search(
        self, measured: Sequence[Example], warm: Sequence[Example], progress: Progress
    ) -> dict[str, str]:
        """Each family's fastest flags, on its last warming requests. It is warmed on those before.

        A family that has none is searched on the measured requests, which favours the peer.
        """
        known = by_family(warm)
        families = {name: known.get(name, cases) for name, cases in by_family(measured).items()}
        held_back = [case for cases in families.values() for case in cases[-TRIES:]]
        earlier = [case for cases in families.values() for case in cases[:-TRIES]]
        runner = BenchRunner(held_back, progress=progress)
        times: dict[str, dict[str, float]] = {family: {} for family in families}
        for flags in self.candidates:
            arm = self._arm(flags, set(families), first_of_each(earlier, 3 * TRIES))
            samples = runner.run(arm, f"Trying {self.name} {flags}").samples
            for family in families:
                own = [sample for sample in samples if sample.family == family]
                ms = sum(math.inf if sample.refusal else sample.wall_ms for sample in own)
                times[family][flags] = ms / max(1, sum(sample.tokens for sample in own))
        print(f"{self.name}, ms a token:", json.dumps(times, indent=2))
        return {family: min(ms, key=ms.__getitem__) for family, ms in times.items()}

    def _arm(self, flags: str, families: set[str], warm: Sequence[Example]) -> Arm:
        learns = self.learns_with and self.learns_with in flags
        lessons = [case for case in warm if learns and case.family in families]
        session = partial(self._session, flags, lessons)
        return Arm(self.name, session, rival=True, families=frozenset(families))

    @contextmanager
    def _session(self, flags: str, warm: Sequence[Example]) -> Iterator[ArmServer]:
        with tempfile.TemporaryDirectory() as folder:
            socket = Path(folder) / "peer.sock"
            with serving(self.command(socket, shlex.split(flags)), socket) as server:
                ask = adapted(server.client)
                warm_up(ask, warm, unreported)
                yield ArmServer(ask, server.pid, server.start_s)
