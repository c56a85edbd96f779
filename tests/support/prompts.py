"""Short ways to make a job and prepare it."""

import json

from gnusnode.base.tenants import Tenant
from gnusnode.inference.chat.job import Job
from gnusnode.inference.chat.prompt.builder import prepare
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.messages import Message, Tool, ToolCall
from tests.support.vocabularies import spelt

ACME = Tenant("acme", "private", bytes(32))
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER, ORDER = Tool("get_weather", "Get the weather.", CITY), Tool("find_order", "Track it.", {})


def call(name, call_id="1", /, **arguments):
    return ToolCall(call_id, name, json.dumps(arguments))


def exchange(*calls, result="Snow"):
    """An assistant's calls, and a result for each."""
    results = (Message("tool", result, tool_call_id=each.id) for each in calls)
    return Message("assistant", "", calls), *results


def job(question="Hello", *later, **fields):
    return Job("id", SamplingParams(), (Message("user", question), *later), **fields)


def prepared(model, asked, tenant=ACME, role="formatter", **options):
    return prepare(asked, model, tenant, role=role, **options)


def prompt_of(model, asked, **options):
    return spelt(model.tokenizer, prepared(model, asked, **options).request.prompt)


def calls_in(answer):
    return [(each.name, json.loads(each.arguments)) for each in answer.calls]
