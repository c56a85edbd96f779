"""One run of `gnusnode train`. It loads the model for itself, so the node may serve meanwhile."""

import json
import math
import random
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import trio

from gnusnode.base.constants import DEFAULT_TENANT, Json, Role
from gnusnode.base.errors import GnusError, SettingError
from gnusnode.base.home import Home
from gnusnode.inference.api.settings import ApiSettings
from gnusnode.inference.chat.job import Job
from gnusnode.inference.chat.roles import role_of
from gnusnode.inference.drafters.heads.file_format import HeadKind
from gnusnode.inference.drafters.heads.recent_answers import RecordedAnswer, TrainingSample
from gnusnode.inference.drafters.heads.settings import HeadSettings
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.model.default import choose_model
from gnusnode.inference.model.files.cache import resolve_sound
from gnusnode.inference.model.loading import Model
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.model.settings import ModelSettings
from gnusnode.teaching.heads.collect import answer_all, replay_all
from gnusnode.teaching.heads.distil import Distiller, TooLittle, TrainingResult
from gnusnode.teaching.heads.requests import builtin_requests, jobs_of, read_requests
from gnusnode.teaching.workspace import OpenNode, greedy_defaults, workspace

GATHERING = 0.7  # of the time, at most. Heads are short of data sooner than of training
MIN_BUDGET_MB = 7  # one head


@dataclass(frozen=True)
class TrainingSettings:
    """What a training needs of its home's configuration."""

    model: ModelSettings
    api: ApiSettings
    heads: HeadSettings
    tenants: Collection[str]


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
    home: Home, config: TrainingSettings, run: TrainingRun, open_node: OpenNode, progress: Progress
) -> Iterator[TrainingResult]:
    """Whatever can be refused is refused before the long work begins."""
    config = replace(config, model=choose_model(config.model, home))
    _check(config, run)
    jobs, requests = _jobs(config, run)
    began = time.monotonic()
    fingerprint = resolve_sound(config.model.name, progress)[1]
    run = replace(run, began=run.began + time.monotonic() - began)
    if run.served and run.served != fingerprint.hex():
        raise SettingError(
            f"The running node's model is not {config.model.name}. `gnusnode status` names it; "
            "give that name with --set model.name=NAME."
        )
    with workspace(home, home.tenant_folder("heads", run.tenant) / "training", open_node) as space:
        checkpoints = space.checkpoints(fingerprint + json.dumps([run.role, requests]).encode())

        async def gather() -> tuple[Model, list[TrainingSample]]:
            progress("Loading the model", 0, 1)
            async with space.node(config.model) as node:
                engine, seconds = node.engine, _gathering_time(run)
                if run.traffic is None:
                    samples = await answer_all(engine, jobs, seconds, checkpoints, progress)
                else:
                    samples = await replay_all(engine, run.traffic, seconds, progress)
                return engine.model, samples

        model, samples = trio.run(gather)
        torch.set_num_threads(model.runtime.threads)
        heads = HeadStore(home, model, config.heads)
        distiller = Distiller(heads, run.tenant, run.role, checkpoints, progress)
        untrained = dict.fromkeys(run.drafters)
        try:
            for result in distiller.run(samples, run.drafters, run.seconds_left):
                del untrained[result.head_key.drafter]
                yield result
        except TooLittle as error:
            asked = len(run.traffic or jobs)
            hint = "Give it more requests." if len(samples) == asked else "Give it more --minutes."
            raise GnusError(f"{error} It got through {len(samples)} of {asked}. {hint}") from None
        late = GnusError(f"No time was left for {', '.join(untrained)}. Give it more --minutes.")
        if untrained.keys() == set(run.drafters):
            raise late  # here, so that the answers are kept: they are still to be used
    if untrained:
        raise late


def _check(config: TrainingSettings, run: TrainingRun) -> None:
    if config.model.name == "none":
        raise SettingError("Training needs a model, and model.name is `none`.")
    if run.tenant not in {DEFAULT_TENANT, *config.tenants}:
        raise SettingError(f"No tenant is named {run.tenant}. Configure it under `tenants`.")
    if config.heads.budget_mb < MIN_BUDGET_MB:
        raise SettingError(f"No head would fit: heads.budget_mb is {config.heads.budget_mb}.")
    if run.traffic is not None and not run.traffic:
        whose = f"tenant {run.tenant}" + f" and role {run.role}" * bool(run.role)
        raise GnusError(
            f"The node remembers no answers for {whose}. It forgets them at a restart, and keeps "
            "none that failed a verifier or had `learn: false`."
        )


def _gathering_time(run: TrainingRun) -> float:
    start_s = run.seconds - run.seconds_left
    if run.seconds_left < start_s:
        raise GnusError(
            f"The time budget is too small for this device, where starting took {start_s:.0f} s. "
            f"Give it --minutes {math.ceil(10 * start_s / 60)} at least; a good head takes 25."
        )
    return GATHERING * run.seconds_left


def _jobs(config: TrainingSettings, run: TrainingRun) -> tuple[list[Job], list[Json]]:
    """The distinct requests of the run's role, and all the lines that were read."""
    if run.traffic is not None:
        return [], []
    lines = [line for path in run.files for line in read_requests(path)]
    if run.files and not lines:
        raise GnusError(f"There are no requests in {', '.join(map(str, run.files))}.")
    lines = lines or list(builtin_requests())
    bodies = [body for _, body in lines]
    defaults = greedy_defaults(config.model, config.api)
    made = zip(map(json.dumps, bodies), jobs_of(lines, defaults), strict=True)
    jobs = list(dict(made).values())
    roles = Counter(map(role_of, jobs))
    if run.role and not roles[run.role]:
        found = ", ".join(f"{count} {role}" for role, count in roles.most_common())
        raise GnusError(
            f"No request has the role {run.role}; there are {found}. "
            'A request can name its own, as in "gnus": {"role": "code"}.'
        )
    # Time may run out before the requests do, so every kind must come early.
    random.Random(0).shuffle(jobs)
    return [job for job in jobs if run.role in (None, role_of(job))], bodies
