"""One benchmark, from its options to its runs."""

import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gnusnode import __version__
from gnusnode.bench.arms import Arm, needs_warming, own_arm
from gnusnode.bench.results import Run, results_writer
from gnusnode.bench.runner import BenchRunner
from gnusnode.bench.temp_nodes import TempNodes, kept_snapshot
from gnusnode.bench.workload import BenchError, prompt_digest
from gnusnode.constants import Json
from gnusnode.examples.example import Example
from gnusnode.model.files import cache
from gnusnode.model.progress import Progress


@dataclass(frozen=True)
class Plan:
    """The model, requests and arms of one benchmark."""

    measured: Sequence[Example]
    warm: Sequence[Example]
    arms: Sequence[str]
    model: str
    settings: Sequence[str] = ()
    runs: int = 3
    temperature: float = 0.0
    clients: int = 4
    snapshot: Path | None = None
    json_file: Path | None = None
    train_minutes: float = 0

    def execute(self, external: Sequence[Arm], progress: Progress) -> Iterator[Run]:
        model = cache.resolve(self.model, progress)
        snapshot = self.snapshot or kept_snapshot(
            model, self.settings, self.warm, self.train_minutes
        )
        nodes = TempNodes(self.model, self.settings, snapshot)
        keep = results_writer(self.json_file, self._setup(model)) if self.json_file else None
        if needs_warming(self.arms):
            self._check_warm_set(nodes.served)
            nodes.warm(self.warm, progress, self.train_minutes)
        arms = [*(own_arm(nodes, name, self.clients) for name in self.arms), *external]
        yield from BenchRunner(self.measured, self.temperature, keep, progress).in_turns(
            arms, self.runs
        )

    def _check_warm_set(self, served: set[str]) -> None:
        known = served | {prompt_digest(case) for case in self.warm}
        if not known:
            raise BenchError("A warm node needs other requests to learn from. Give --warm FILE.")
        for case in self.measured if self.runs else ():
            if prompt_digest(case) in known:
                raise BenchError(
                    f"{case.id} is also a warming request, so the node would merely copy its "
                    "answer. Warm up on other prompts."
                )

    def _setup(self, model: Path) -> Json:
        return {
            "gnusnode": __version__,
            "model": self.model,
            "sha256": cache.fingerprint(model).hex(),
            "settings": self.settings,
            "temperature": self.temperature,
            "warm_requests": len(self.warm),
            "machine": platform.machine(),
            "cores": os.cpu_count(),
        }
