"""One run of `gnusnode train`. It loads the model for itself, so the node may serve meanwhile."""

import hashlib
import random
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import trio

from gnusnode.config import Config
from gnusnode.drafters.heads.file import HeadKind
from gnusnode.drafters.heads.journal import Sample, Transcript
from gnusnode.drafters.heads.store import Heads, tenant_folder
from gnusnode.engine.engine import Engine
from gnusnode.engine.role import role_of
from gnusnode.errors import SettingError
from gnusnode.home import Home
from gnusnode.model.progress import Progress
from gnusnode.node import open_engine
from gnusnode.terms import DEFAULT_TENANT, Role
from gnusnode.train.checkpoints import Checkpoints
from gnusnode.train.distil import Distillery, Result
from gnusnode.train.gather import answer_all, replay_all
from gnusnode.train.requests import jobs_of, read_requests
from gnusnode.train.starter import starter_requests

GATHERING = 0.7  # of the time, at most. Heads are short of data sooner than of training


@dataclass(frozen=True)
class Traffic:
    model: str  # the fingerprint of the one that answered
    transcripts: Sequence[Transcript]


@dataclass(frozen=True)
class Course:
    tenant: str
    role: Role | None
    drafters: Sequence[HeadKind]
    seconds: float
    files: Sequence[Path] = ()  # of requests; with none and no traffic, the starter requests
    traffic: Traffic | None = None


def train(home: Home, config: Config, course: Course, progress: Progress) -> Iterator[Result]:
    if course.tenant not in {DEFAULT_TENANT, *config.tenants}:
        raise SettingError(f"No tenant is named {course.tenant}. Configure it under `tenants`.")
    distillery, samples, deadline = trio.run(_gather, home, config, course, progress)
    yield from distillery.run(samples, course.drafters, deadline - time.monotonic())
    distillery.kept.clear()


async def _gather(
    home: Home, config: Config, course: Course, progress: Progress
) -> tuple[Distillery, list[Sample], float]:
    lines = _requests(course)
    jobs = jobs_of(lines, config, course.tenant)
    jobs = [job for job in jobs if course.role in (None, role_of(job))]
    async with _scratch_engine(config, progress) as engine:
        deadline = time.monotonic() + course.seconds  # fetching the model is not counted
        folder = tenant_folder(home, course.tenant) / "training"
        kept = Checkpoints(folder, _name(engine, course, [line for _, line in lines]))
        seconds, traffic = GATHERING * course.seconds, course.traffic
        if traffic is None:
            samples = await answer_all(engine, jobs, seconds, kept, progress)
        elif traffic.model == engine.model.fingerprint.hex():
            samples = await replay_all(engine, traffic.transcripts, seconds, progress)
        else:
            raise SettingError("The node runs another model. Name it with --set model.name=NAME.")
        heads = Heads(home, engine.model, config.heads)
    return Distillery(heads, course.tenant, course.role, kept, progress), samples, deadline


def _requests(course: Course) -> list[tuple[str, bytes]]:
    lines = [line for path in course.files for line in read_requests(path)]
    if not course.files and course.traffic is None:
        lines = list(starter_requests())
    # Time may run out before the requests do, so every kind must come early.
    random.Random(0).shuffle(lines)
    return lines


@asynccontextmanager
async def _scratch_engine(config: Config, progress: Progress) -> AsyncIterator[Engine]:
    """In a home of its own, since the node may hold the real one, and must learn nothing here."""
    config = replace(config, policy=replace(config.policy, learn=False))
    with tempfile.TemporaryDirectory() as scratch:
        home = Home(Path(scratch))
        async with open_engine(home, config, lambda: nullcontext(progress)) as engine:
            yield engine


def _name(engine: Engine, course: Course, requests: Sequence[bytes]) -> str:
    parts = [engine.model.fingerprint, str(course.role).encode(), *requests]
    return hashlib.sha256(b"\n".join(parts)).hexdigest()[:16]
