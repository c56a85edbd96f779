"""The four things that each client is asked to do, and what counts as done.

A client is a class with a method for each. It finds the node in the environment, and sets nothing.
"""

from typing import Literal

from pydantic import BaseModel

MODEL = "gpt-4o-mini"
TASKS = "chat", "stream", "tools", "structured"
QUESTIONS = {
    "chat": "What is the capital of France?",
    "stream": "What is the capital of France?",
    "tools": "What is the weather in Oslo?",
    "structured": "Anna is 31 years old. Give her name and age as JSON.",
}
asked_cities = []


class Person(BaseModel):
    name: str
    age: int


class City(BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Paris"]


def get_weather(city: Literal["Oslo", "Paris"]) -> str:
    """Get the weather in a city."""
    asked_cities.append(city)
    return "It is snowing."


def environment(url):
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "none",
        "OLLAMA_HOST": url,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "OLLAMA_NO_CLOUD": "1",
    }


def perform(client, task):
    asked_cities.clear()
    result = getattr(client, task)(QUESTIONS[task])
    match task:
        case "chat":
            assert "Paris" in result, result
        case "stream":
            assert "Paris" in "".join(result), result
        case "tools":
            assert asked_cities == ["Oslo"] and "snow" in result, (asked_cities, result)
        case "structured":
            assert result == Person(name="Anna", age=31), result
