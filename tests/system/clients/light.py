"""The clients that the suite has too."""

import asyncio
import json

import ollama
import openai
from pydantic_ai import Agent

from tests.system.clients.tasks import MODEL, City, Person, get_weather

WEATHER = openai.pydantic_function_tool(City, name="get_weather")


def user(text):
    return [{"role": "user", "content": text}]


class OpenAiChat:
    def __init__(self):
        self.api = openai.OpenAI().chat.completions

    def chat(self, text):
        return self.api.create(model=MODEL, messages=user(text)).choices[0].message.content

    def stream(self, text):
        with self.api.stream(model=MODEL, messages=user(text)) as events:
            return [event.delta for event in events if event.type == "content.delta"]

    def tools(self, text):
        messages = user(text)
        while True:
            reply = self.api.parse(model=MODEL, messages=messages, tools=[WEATHER]).choices[0]
            if not reply.message.tool_calls:
                return reply.message.content
            messages.append(reply.message)
            for call in reply.message.tool_calls:
                result = get_weather(call.function.parsed_arguments.city)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    def structured(self, text):
        done = self.api.parse(model=MODEL, messages=user(text), response_format=Person)
        return done.choices[0].message.parsed


class OpenAiResponses:
    def __init__(self):
        self.api = openai.OpenAI().responses

    def chat(self, text):
        return self.api.create(model=MODEL, input=text).output_text

    def stream(self, text):
        with self.api.stream(model=MODEL, input=text) as events:
            return [event.delta for event in events if event.type == "response.output_text.delta"]

    def tools(self, text):
        asked = {"model": MODEL, "tools": [{"type": "function"} | WEATHER["function"]]}
        response = self.api.create(input=text, **asked)
        while calls := [item for item in response.output if item.type == "function_call"]:
            results = [
                {"type": "function_call_output", "call_id": call.call_id}
                | {"output": get_weather(**json.loads(call.arguments))}
                for call in calls
            ]
            response = self.api.create(input=results, previous_response_id=response.id, **asked)
        return response.output_text

    def structured(self, text):
        return self.api.parse(model=MODEL, input=text, text_format=Person).output_parsed


class PydanticAi:
    model = f"openai:{MODEL}"

    def chat(self, text):
        return self._run(text)

    def stream(self, text):
        async def deltas():
            async with Agent(self.model) as agent, agent.run_stream(text) as run:
                return [delta async for delta in run.stream_text(delta=True, debounce_by=None)]

        return asyncio.run(deltas())

    def tools(self, text):
        return self._run(text, tools=[get_weather])

    def structured(self, text):
        return self._run(text, output_type=Person)

    def _run(self, text, **options):
        async def run():
            async with Agent(self.model, **options) as agent:
                return (await agent.run(text)).output

        return asyncio.run(run())


class Ollama:
    def __init__(self):
        self.api = ollama.Client()

    def chat(self, text):
        return self.api.chat(MODEL, user(text)).message.content

    def stream(self, text):
        return [part.message.content for part in self.api.chat(MODEL, user(text), stream=True)]

    def tools(self, text):
        messages = user(text)
        while (reply := self.api.chat(MODEL, messages, tools=[get_weather]).message).tool_calls:
            messages.append(reply)
            for call in reply.tool_calls:
                result = get_weather(**call.function.arguments)
                messages.append({"role": "tool", "tool_name": "get_weather", "content": result})
        return reply.content

    def structured(self, text):
        reply = self.api.chat(MODEL, user(text), format=Person.model_json_schema())
        return Person.model_validate_json(reply.message.content)


LIGHT = OpenAiChat, OpenAiResponses, PydanticAi, Ollama
