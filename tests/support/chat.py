"""A real chat service on a real engine, and short ways to put jobs to it."""

import json
from contextlib import asynccontextmanager
from dataclasses import fields, replace

import trio

from gnusnode.base.tenants import Tenant
from gnusnode.inference.api.bodies import read_body
from gnusnode.inference.api.openai.schemas import ChatRequest
from gnusnode.inference.api.openai.to_jobs import RequestDefaults, parse_chat
from gnusnode.inference.api.settings import ApiSettings
from gnusnode.inference.chat.job import Job, JobOptions
from gnusnode.inference.chat.service import ChatService
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.messages import Message
from gnusnode.inference.model.settings import ModelSettings
from gnusnode.inference.verifiers.settings import VerifySettings
from tests.support.engines import running_engine

TENANTS = {"default": Tenant("default", "keyed", bytes(range(32)))}


@asynccontextmanager
async def running_chat(model, *, node="here", drafters=None, learn=None, finished=None, **settings):
    async with running_engine(model, drafters, learn=learn, finished=finished) as engine:
        chat = ChatService(engine, TENANTS, VerifySettings(**settings), node)
        async with trio.open_nursery() as nursery:
            await nursery.start(chat.run)
            yield chat
            nursery.cancel_scope.cancel()


def job_for(question, system=None, **given):
    """A greedy job. Keywords are fields of `Job` or of its `JobOptions`."""
    options = {each.name: given.pop(each.name) for each in fields(JobOptions) if each.name in given}
    messages = (*([Message("system", system)] if system else []), Message("user", question))
    job = Job("id", SamplingParams(), messages, max_tokens=24, options=JobOptions(**options))
    return replace(job, **given)


def jobs_in(path, count):
    """The first requests of a workload file, as greedy jobs."""
    terms = RequestDefaults("default", ApiSettings(), ModelSettings(temperature=0))
    requests = [json.loads(line)["request"] for line in path.read_text().splitlines()[:count]]
    bodies = [read_body(ChatRequest, json.dumps(each | {"seed": 0}).encode()) for each in requests]
    return [parse_chat(body, terms).jobs[0] for body in bodies]


async def events_of(answerer, job):
    """The deltas and the answer, which must agree."""
    async with answerer.answer(job) as events:
        *deltas, answer = [event async for event in events]
    if job.stream and not job.resume:
        assert "".join(delta.content for delta in deltas) == answer.content
        assert tuple(token for delta in deltas for token in delta.tokens) == answer.tokens
        arguments = "".join(call.arguments for delta in deltas for call in delta.calls)
        assert arguments == "".join(call.arguments for call in answer.calls)
    return deltas, answer


async def answer_of(answerer, job):
    return (await events_of(answerer, job))[1]
