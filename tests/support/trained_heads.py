"""Heads that were really trained, briefly, on the 135M model. One set serves every test."""

import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trio

from gnusnode.base.home import Home
from gnusnode.base.tenants import Tenant
from gnusnode.inference.chat.prompt.builder import prepare
from gnusnode.inference.chat.roles import role_of
from gnusnode.inference.drafters.causal_head import CausalDrafter, SurvivalProfiles
from gnusnode.inference.drafters.heads import file_format
from gnusnode.inference.drafters.heads.settings import HeadSettings
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.drafters.micro_diffusion import MicroDiffusion
from gnusnode.inference.model.progress import unreported
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.settings import VtgSettings
from gnusnode.inference.vtg.types import VerifiedAnswer
from gnusnode.node.config import Config
from gnusnode.teaching.heads.collect import answer_all
from gnusnode.teaching.heads.distil import Distiller
from gnusnode.teaching.heads.requests import jobs_of
from gnusnode.teaching.workspace import Checkpoints, greedy_defaults
from tests.support.engines import FixedGovernor, running_engine

TENANT = Tenant("default", "private", bytes(32))
OPERATIONS = ["adds", "multiplies", "subtracts", "divides", "compares", "averages"]
PEOPLE = ["Anna", "Bruno", "Clara", "David", "Emma", "Felix", "Greta", "Henry", "Ida", "Jonas"]
CITIES = ["Paris", "Rome", "Oslo", "Lima", "Cairo"]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "city": {"type": "string", "maxLength": 20},
        "kind": {"enum": ["person", "company"]},
    },
    "required": ["name", "city", "kind"],
    "additionalProperties": False,
}


def body(text, **fields):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": 32} | fields


def code(verb, things="numbers"):
    return body(f"Write a Python function that {verb} two {things}.")


def record(person, city):
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    return body(f"{person} lives in {city}.", response_format=form)


TRAINING_REQUESTS = [
    code(verb, things) for verb in OPERATIONS for things in ("numbers", "integers")
]
TRAINING_REQUESTS += [record(person, CITIES[index % 5]) for index, person in enumerate(PEOPLE)]


def jobs(bodies):
    return jobs_of([("test", each) for each in bodies], greedy_defaults(Config().model))


def request(model, given):
    (job,) = jobs([given])
    return prepare(job, model, TENANT, role=role_of(job)).request


@dataclass(frozen=True)
class TrainedHeads:
    samples: list
    results: dict
    files: dict  # by drafter

    def verified_answers(self):
        for number, sample in enumerate(self.samples):
            each = sample.recorded
            forced = frozenset(range(each.start, len(each.tokens))) - set(each.free.tolist())
            tokens = tuple(each.tokens.tolist())
            yield VerifiedAnswer(each.topic, str(number), tokens, each.start, forced, True, 1.0)

    def altered(self, drafter="frozen_micro_mtp", relabel=lambda label: label, **changes):
        """A well-formed file with another label, or with some tensors changed by a function."""
        label, tensors = file_format.decode(self.files[drafter])
        changed = {name: change(tensors[name]) for name, change in changes.items()}
        return file_format.encode(relabel(label), {**tensors, **changed})

    def useless(self, drafter="frozen_micro_mtp"):
        return self.altered(drafter, answer=np.negative)


_trained = {}


def trained_heads(model):
    if model.fingerprint not in _trained:
        with tempfile.TemporaryDirectory() as folder:
            _trained[model.fingerprint] = _train(model, Path(folder))
    return _trained[model.fingerprint]


def _train(model, folder):
    checkpoints = Checkpoints(folder / "training", "test")

    async def gather():
        async with running_engine(model) as engine:
            return await answer_all(engine, jobs(TRAINING_REQUESTS), 3600, checkpoints, unreported)

    samples = trio.run(gather)
    heads = heads_in(folder, model)
    # The time is ample, so the number of steps is fixed.
    results = list(
        Distiller(heads, "default", None, checkpoints, unreported).run(
            samples, file_format.KINDS, 1e6
        )
    )
    files = {head_key.drafter: heads.path(head_key).read_bytes() for head_key in heads.held}
    return TrainedHeads(samples, {result.head_key.drafter: result for result in results}, files)


def heads_in(folder, model, *files, tenant="default", **settings):
    heads = HeadStore(Home(folder), model, HeadSettings(**settings))
    for data in files:
        heads.install(tenant, data)
    return heads


@asynccontextmanager
async def neural_engine(model, folder, files, **decisions):
    """An engine with no guessers but the heads, and its graph."""
    heads = heads_in(folder, model, *files)
    tenants = {"default": TENANT, "other": Tenant("other", "private", bytes(32))}
    graph = Graph(folder / "vtg", VtgSettings(), model.fingerprint, tenants)
    survival, diffusion = SurvivalProfiles(graph), MicroDiffusion(heads, graph, model.tokenizer)
    has_tree = any(head_key.drafter == "tiny_causal_tree" for head_key in heads.held)
    causal = CausalDrafter("tiny_causal_tree" if has_tree else "frozen_micro_mtp", heads, survival)
    policy_service = FixedGovernor(**decisions)
    policy_service.wants_trace = lambda: False

    def learn(verified):
        survival.learn(verified)
        diffusion.learn(verified)

    try:
        async with running_engine(model, [causal, diffusion], policy_service, learn) as engine:
            yield engine, graph
    finally:
        graph.close()
