"""One run of `gnusnode train`. It loads the model for itself, so the node may serve meanwhile."""

import hashlib
import math
import random
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import trio

from gnusnode.chat.job import Job
from gnusnode.chat.roles import role_of
from gnusnode.config import Config
from gnusnode.constants import DEFAULT_TENANT, Role
from gnusnode.drafters.heads.file_format import HeadKind
from gnusnode.drafters.heads.recent_answers import RecordedAnswer, TrainingSample
from gnusnode.drafters.heads.store import HeadStore
from gnusnode.engine.engine import Engine
from gnusnode.errors import GnusError, SettingError
from gnusnode.home import Home, make_folder
from gnusnode.model.default import choose_model
from gnusnode.model.files.cache import resolve_sound
from gnusnode.model.loading import Model
from gnusnode.model.progress import Progress
from gnusnode.node import open_engine
from gnusnode.train.builtin_requests import builtin_requests
from gnusnode.train.checkpoints import Checkpoints
from gnusnode.train.collect import answer_all, replay_all
from gnusnode.train.distil import Distiller, TooLittle, TrainingResult
from gnusnode.train.requests import jobs_of, read_requests
from gnusnode.train.scratch import scratch_config, scratch_home

GATHERING = 0.7  # of the time, at most. Heads are short of data sooner than of training
MIN_BUDGET_MB = 5  # one head


@dataclass(frozen=True)
class TrainingRun:
    """The arguments of one `gnusnode train` command."""

    tenant: str
    role: Role | None
    drafters: Sequence[HeadKind]
    began: float  # by `time.monotonic`
    seconds: float  # for everything but fetching the model
    files: Sequence[Path] = ()  # of requests; with none and no traffic, the built-in ones
    traffic: Sequence[RecordedAnswer] | None = None
    served: str | None = None  # the fingerprint of the running node's model

    @property
    def seconds_left(self) -> float:
        return self.began + self.seconds - time.monotonic()


def train(
    home: Home, config: Config, training_run: TrainingRun, progress: Progress
) -> Iterator[TrainingResult]:
    """Whatever can be refused is refused before the long work begins."""
    config = replace(config, model=choose_model(config.model, home))
    _check(config, training_run)
    jobs, requests = _jobs(config, training_run)
    began = time.monotonic()
    fingerprint = resolve_sound(config.model.name, progress)[1]
    training_run = replace(training_run, began=training_run.began + time.monotonic() - began)
    if training_run.served and training_run.served != fingerprint.hex():
        raise SettingError(
            f"The running node's model is not {config.model.name}. `gnusnode status` names it; "
            "give that name with --set model.name=NAME."
        )
    folder = home.tenant_folder("heads", training_run.tenant) / "training"
    make_folder(folder)
    with Home(folder).lock():  # Two runs would delete each other's checkpoints.
        run = hashlib.sha256(b"\n".join([fingerprint, str(training_run.role).encode(), *requests]))
        checkpoints = Checkpoints(folder, run.hexdigest()[:16])

        async def gather() -> tuple[Model, list[TrainingSample]]:
            progress("Loading the model", 0, 1)
            async with _scratch_engine(home, config, folder) as engine:
                seconds = _gathering_time(training_run)
                if training_run.traffic is None:
                    return engine.model, await answer_all(
                        engine, jobs, seconds, checkpoints, progress
                    )
                return engine.model, await replay_all(
                    engine, training_run.traffic, seconds, progress
                )

        model, samples = trio.run(gather)
        torch.set_num_threads(model.runtime.threads)
        heads = HeadStore(home, model, config.heads)
        distiller = Distiller(heads, training_run.tenant, training_run.role, checkpoints, progress)
        trained = False
        try:
            for result in distiller.run(samples, training_run.drafters, training_run.seconds_left):
                trained = True
                yield result
        except TooLittle as error:
            asked = len(training_run.traffic or jobs)
            hint = "Give it more requests." if len(samples) == asked else "Give it more --minutes."
            raise GnusError(f"{error} It got through {len(samples)} of {asked}. {hint}") from None
        if trained:  # Else the answers are still to be used.
            checkpoints.clear()


def _check(config: Config, training_run: TrainingRun) -> None:
    if config.model.name == "none":
        raise SettingError("Training needs a model, and model.name is `none`.")
    if training_run.tenant not in {DEFAULT_TENANT, *config.tenants}:
        raise SettingError(
            f"No tenant is named {training_run.tenant}. Configure it under `tenants`."
        )
    if config.heads.budget_mb < MIN_BUDGET_MB:
        raise SettingError(f"No head would fit: heads.budget_mb is {config.heads.budget_mb}.")
    if training_run.traffic is not None and not training_run.traffic:
        whose = f"tenant {training_run.tenant}" + f" and role {training_run.role}" * bool(
            training_run.role
        )
        raise GnusError(
            f"The node remembers no answers for {whose}. It forgets them at a restart, and keeps "
            "none that failed a verifier or had `learn: false`."
        )


def _gathering_time(training_run: TrainingRun) -> float:
    start_s = training_run.seconds - training_run.seconds_left
    if training_run.seconds_left < start_s:
        raise GnusError(
            f"The time budget is too small for this device, where starting took {start_s:.0f} s. "
            f"Give it --minutes {math.ceil(10 * start_s / 60)} at least; a good head takes 25."
        )
    return GATHERING * training_run.seconds_left


def _jobs(config: Config, training_run: TrainingRun) -> tuple[list[Job], list[bytes]]:
    """The distinct requests of the run's role, and all the lines that were read."""
    if training_run.traffic is not None:
        return [], []
    lines = [line for path in training_run.files for line in read_requests(path)]
    if training_run.files and not lines:
        raise GnusError(f"There are no requests in {', '.join(map(str, training_run.files))}.")
    lines = lines or list(builtin_requests())
    bodies = [body for _, body in lines]
    jobs = list(dict(zip(bodies, jobs_of(lines, config, DEFAULT_TENANT), strict=True)).values())
    roles = Counter(map(role_of, jobs))
    if training_run.role and not roles[training_run.role]:
        found = ", ".join(f"{count} {role}" for role, count in roles.most_common())
        raise GnusError(
            f"No request has the role {training_run.role}; there are {found}. "
            'A request can name its own, as in "gnus": {"role": "code"}.'
        )
    # Time may run out before the requests do, so every kind must come early.
    random.Random(0).shuffle(jobs)
    return [job for job in jobs if training_run.role in (None, role_of(job))], bodies


@asynccontextmanager
async def _scratch_engine(home: Home, config: Config, folder: Path) -> AsyncIterator[Engine]:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = scratch_home(home, Path(name))
        async with open_engine(scratch, scratch_config(config.model)) as engine:
            yield engine
