"""The clients that only the drill has: frameworks with many dependencies, and other programs."""

import asyncio
import json
import os
import subprocess

import agents
from langchain.agents import create_agent
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI

from tests.system.clients.tasks import MODEL, Person, get_weather


class AgentsSdk:
    loop = asyncio.Runner()  # the SDK keeps one HTTP client for the whole process

    def chat(self, text):
        return self._run(text)

    def stream(self, text):
        async def deltas():
            events = agents.Runner.run_streamed(agents.Agent("helper"), text).stream_events()
            raw = [event.data async for event in events if event.type == "raw_response_event"]
            return [event.delta for event in raw if event.type == "response.output_text.delta"]

        return self.loop.run(deltas())

    def tools(self, text):
        return self._run(text, tools=[agents.function_tool(get_weather)])

    def structured(self, text):
        return self._run(text, output_type=Person)

    def _run(self, text, **options):
        agent = agents.Agent("helper", **options)
        return self.loop.run(agents.Runner.run(agent, text)).final_output


class LangChainOpenAi:
    def __init__(self):
        self.model = ChatOpenAI(model=MODEL)

    def chat(self, text):
        return self.model.invoke(text).text

    def stream(self, text):
        return [chunk.text for chunk in self.model.stream(text)]

    def tools(self, text):
        agent = create_agent(self.model, [get_weather])
        return agent.invoke({"messages": [text]})["messages"][-1].text

    def structured(self, text):
        return self.model.with_structured_output(Person).invoke(text)


class LangChainResponses(LangChainOpenAi):
    def __init__(self):
        self.model = ChatOpenAI(model=MODEL, use_responses_api=True)


class LangChainOllama(LangChainOpenAi):
    def __init__(self):
        self.model = ChatOllama(model=MODEL)


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-500:]
    return done.stdout


class JavaScriptChat:
    """It runs clients.mjs, which has been copied beside the `node_modules` in CLIENTS_FOLDER."""

    api = "chat"

    def chat(self, text):
        return self._run("chat", text)

    def stream(self, text):
        return self._run("stream", text)

    def tools(self, text):
        cities, reply = self._run("tools", text)
        for city in cities:
            get_weather(city)
        return reply

    def structured(self, text):
        return Person(**self._run("structured", text))

    def _run(self, task, text):
        program = f"{os.environ['CLIENTS_FOLDER']}/clients.mjs"
        return json.loads(output_of("node", program, self.api, task, MODEL, text))


class JavaScriptResponses(JavaScriptChat):
    api = "responses"


class OllamaCommand:
    """It has no tools, and no schema. It always streams."""

    def chat(self, text):
        return output_of("ollama", "run", MODEL, text)

    def structured(self, text):
        return Person.model_validate_json(output_of("ollama", "run", MODEL, "--format=json", text))


HEAVY = (
    *(AgentsSdk, LangChainOpenAi, LangChainResponses, LangChainOllama),
    *(JavaScriptChat, JavaScriptResponses, OllamaCommand),
)
