"""One benchmark, from its options to its runs. Each run of ours has a new process and home."""

import os
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from gnusnode import __version__
from gnusnode.base.constants import Json
from gnusnode.cli.bench.arms import Arm, Ask, needs_warming, own_arm
from gnusnode.cli.bench.process import peak_memory_mb
from gnusnode.cli.bench.results import Keep, Measurement, Run, results_writer
from gnusnode.cli.bench.temp_nodes import TempNodes, kept_snapshot
from gnusnode.cli.bench.workload import BenchError, digest, mixed, primers, prompt_digest
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.progress import Progress, unreported
from gnusnode.teaching.examples.asking import ask_all, in_thread
from gnusnode.teaching.examples.client import RequestFailed
from gnusnode.teaching.examples.example import Example, by_family
from gnusnode.teaching.examples.judge import judge


@dataclass(frozen=True)
class BenchPlan:
    """The model, requests and arms of one benchmark."""

    measured: Sequence[Example]
    warm: Sequence[Example]
    arms: Sequence[str]
    model: str
    settings: Sequence[str] = ()
    runs: int = 3
    temperature: float | None = 0.0  # None leaves it to each request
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
        path = self.json_file
        with results_writer(path, self._setup(model)) if path else nullcontext() as keep:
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


@dataclass(frozen=True)
class BenchRunner:
    """Sends the requests to each arm, and records the measurements."""

    cases: Sequence[Example]
    temperature: float | None = 0.0
    keep: Keep | None = None
    progress: Progress = unreported

    def in_turns(self, arms: Sequence[Arm], runs: int) -> Iterator[Run]:
        for number in range(1, runs + 1):
            for arm in arms:
                yield self.run(arm, f"Run {number} of {runs}: {arm.name}")

    def run(self, arm: Arm, stage: str) -> Run:
        cases = [case for case in self.cases if not arm.families or case.family in arm.families]
        batches = [mixed(cases)] if arm.clients > 1 else list(by_family(cases).values())
        samples: list[Measurement] = []
        busy_s = 0.0

        def progress(stage: str, done: int, _: int) -> None:
            if done:
                self.progress(stage, len(samples) + done, len(cases))

        self.progress(stage, 0, len(cases))
        with arm.open() as server:
            for batch in batches:
                # A server in service has its usual system prompts cached, cold or warm.
                for primer in primers(batch):
                    with suppress(RequestFailed):
                        server.ask(primer.request)
                start = time.perf_counter()
                measure = partial(self._measure, server.ask)
                samples += trio.run(ask_all, measure, batch, progress, stage, arm.clients)
                busy_s += time.perf_counter() - start
            peak_mb = peak_memory_mb(server.pid) if server.pid else None
        run = Run(arm.name, arm.rival, arm.clients, busy_s, server.start_s, peak_mb, (*samples,))
        if self.keep:
            self.keep(run)
        return run

    async def _measure(self, ask: Ask, case: Example) -> Measurement:
        prompt = prompt_digest(case)
        request = {"seed": int(prompt[:7], 16)} | case.request
        if self.temperature is not None:
            request["temperature"] = self.temperature
        try:
            reply = await in_thread(ask, request)
        except RequestFailed as refusal:
            sample = Measurement(case.id, case.family, prompt, refusal=str(refusal))
        else:
            sample = Measurement(
                case.id,
                case.family,
                prompt,
                answer=digest([reply.tool, reply.text]),
                right=judge(case, reply.message).right if case.is_labelled else None,
                wall_ms=reply.ms,
                decode_ms=reply.decode_ms or 0,
                tokens=reply.tokens,
                usage=reply.usage,
                gnus=reply.gnus,
            )
        if self.keep:
            self.keep(sample)
        return sample
