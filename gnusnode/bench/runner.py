"""Runs the arms in turns. Each run has a new process, so that no cache has seen its prompts."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from gnusnode.bench.arms import Arm, Ask
from gnusnode.bench.process import peak_memory_mb
from gnusnode.bench.results import Keep, Measurement, Run
from gnusnode.bench.temp_nodes import clients
from gnusnode.bench.workload import digest, mixed, primers, prompt_digest
from gnusnode.examples.client import RequestFailed
from gnusnode.examples.example import Example, by_family
from gnusnode.examples.judge import judge
from gnusnode.model.progress import Progress, unreported


@dataclass(frozen=True)
class BenchRunner:
    """Sends the requests to each arm, and records the measurements."""

    cases: Sequence[Example]
    temperature: float = 0.0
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
        self.progress(stage, 0, len(cases))
        with arm.open() as server, clients(arm.clients) as pool:
            for batch in batches:
                _prime(server.ask, batch)
                start = time.perf_counter()
                for sample in pool.map(partial(self._measure, server.ask), batch):
                    samples.append(sample)
                    self._keep(sample)
                    self.progress(stage, len(samples), len(cases))
                busy_s += time.perf_counter() - start
            peak_mb = peak_memory_mb(server.pid) if server.pid else None
        run = Run(arm.name, arm.rival, arm.clients, busy_s, server.start_s, peak_mb, (*samples,))
        self._keep(run)
        return run

    def _measure(self, ask: Ask, case: Example) -> Measurement:
        prompt = prompt_digest(case)
        seed = int(prompt[:7], 16)
        try:
            reply = ask({"seed": seed} | case.request | {"temperature": self.temperature})
        except RequestFailed as refusal:
            return Measurement(case.id, case.family, prompt, refusal=str(refusal))
        return Measurement(
            case.id,
            case.family,
            prompt,
            answer=digest([reply.tool, reply.text]),
            right=judge(case, reply.message).right if case.is_labelled else None,
            wall_ms=reply.wall_ms,
            decode_ms=reply.decode_ms,
            tokens=reply.tokens,
            usage=reply.usage,
            gnus=reply.gnus,
        )

    def _keep(self, item: Measurement | Run) -> None:
        if self.keep:
            self.keep(item)


def _prime(ask: Ask, cases: Sequence[Example]) -> None:
    """A server in service has its usual system prompts cached, whether it is cold or warm."""
    for primer in primers(cases):
        with suppress(RequestFailed):
            ask(primer.request)
