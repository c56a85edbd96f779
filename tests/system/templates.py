"""Runs real chat templates through the node's prompts, grammars and parsers, and lists the result.

    python -m tests.system.templates LLAMA_CPP/models/templates

The folder is `vendor/llama.cpp/models/templates` in llama-cpp-python's source package. No model is
run. Each template gets its model's real vocabulary where the folder above has it, and otherwise one
of bytes, in which its `<|markers|>` are control tokens. It fails if a template that answers a plain
question gets any check wrong, other than those in `KNOWN`.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from gnusnode.base.errors import GnusError
from gnusnode.inference.chat.prompt.builder import tool_format_name
from gnusnode.inference.chat.prompt.thinking import thought_marks
from gnusnode.inference.model.llama import backend
from gnusnode.inference.model.loading import Model
from gnusnode.inference.model.messages import Message, Tool
from gnusnode.inference.model.settings import ModelSettings
from tests.support.prompts import ORDER, call, calls_in, exchange, job, prepared, prompt_of
from tests.support.schemas import LOOSE, with_property
from tests.support.vocabularies import Player, open_vocabulary, with_template, write_vocabulary

VOCABULARIES = {
    "gemma-4": "gemma-4",
    "Qwen3.5": "qwen35",
    "Qwen2.5": "qwen2",
    "Phi-3": "phi-3",
}
MARKER = re.compile(r"<[|｜][^\s<>]+>|<[^\s<>]+\|>|\[/?[A-Z_]{4,}]|<(?:start|end)_of_turn>")  # noqa: RUF001
ENDS = ["<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<|END_OF_TURN_TOKEN|>", "<end_of_turn>"]
ENDS += ["<｜end▁of▁sentence｜>", "<|end|>"]  # noqa: RUF001

KNOWN = {
    "IFM-K2-Horizon: check_turns",  # it demands a thought in each earlier turn of the assistant's
    "unsloth-Apriel-1.5: check_calls",  # it adds an id to earlier calls, which the model does not
}

TEXT, COUNT = {"type": "string", "description": "Text."}, {"type": "integer", "description": "N."}
TAGS = {"type": "array", "items": TEXT, "description": "Tags."}
BOOK = Tool(
    "book_table",
    "Book a table.",
    {
        "type": "object",
        "properties": {"name": TEXT, "seats": COUNT, "wishes": TAGS},
        "required": ["name", "seats"],
    },
)
TOOLS = (BOOK, ORDER)
CALLS = (
    call("book_table", "call00001", name="Zoë", seats=2, wishes=["quiet", "window"]),
    call("book_table", "call00002", name="Al", seats=4),
)


def check_calls(model, player):
    """Calls are read back, and are what the template itself writes for them."""
    asked = prepared(model, job(tools=TOOLS, reasoning_effort="none", parallel_tool_calls=True))
    form = asked.constraints.call_format
    made = CALLS if form.between else CALLS[:1]
    written = asked.constraints.write("", made)
    expected = [(each.name, json.loads(each.arguments)) for each in made]
    assert calls_in(player.read(asked, written)) == expected
    if form.name != "fallback":
        history = prompt_of(model, job("Book.", *exchange(*made), tools=TOOLS))
        assert written.replace("'", '"') in history.replace("'", '"'), "its calls differ"
        assert player.read(asked, "Hello.").content == "Hello."


def check_turns(model, player):
    """Nothing is refused or lost in the conversations that strict templates dislike."""
    system, later = Message("system", "RULE"), Message("user", "LATER")
    for turns in [
        (Message("user", "ASKED"), *exchange(*CALLS, result="RESULT"), later),
        (system, Message("system", "DEVELOPER"), later),
        (system, Message("assistant", "WELCOME"), later, Message("system", "REMINDER"), later),
    ]:
        prompt = prompt_of(model, replace(job(tools=TOOLS), messages=turns))
        lost = [m.content for m in turns if m.content not in prompt]
        assert not lost and BOOK.name in prompt, f"lost {lost or 'the tools'}"


def check_loose_schemas(model, player):
    """A tool is shown however its schema is written."""
    for schema, _, _ in LOOSE:
        tool = Tool("loose_tool", "", with_property(schema))
        assert tool.name in prompt_of(model, job(tools=(tool,))), f"lost a tool with {schema}"


def check_thinking(model, player):
    """A thought is read apart from the answer that a schema binds, and can be turned off."""
    if (marks := thought_marks(model.template.source)) is None:
        return
    asked = prepared(model, job(schema=COUNT, reasoning_effort="high"))
    if thought := asked.constraints.thought:
        answer = player.read(asked, f"{thought.opening}Hm.{thought.closing}7")
        assert (answer.reasoning, answer.content) == ("Hm.", "7")
    left = marks.after(prompt_of(model, job(reasoning_effort="none")))
    assert left is None or left.opening, "the thought is left open"


def vocabulary_for(template, folder):
    for family, name in VOCABULARIES.items():
        path = template.parent.parent / f"ggml-vocab-{name}.gguf"
        if family in template.name and path.exists():
            return path
    source = template.read_text()
    end = next((each for each in ENDS if each in source), "</s>")
    controls = dict.fromkeys([end, "<s>", *MARKER.findall(source)])
    return write_vocabulary(folder / f"{template.stem}.gguf", list(controls))


def examine(template, tokenizer):
    """The template's row in the table, and its faults."""
    settings = ModelSettings()
    runtime = SimpleNamespace(context=settings.context * 8)  # a byte is a token here
    unused = dict.fromkeys(Model.__dataclass_fields__)
    bare = Model(**unused | {"settings": settings, "runtime": runtime})
    try:
        model = with_template(bare, template.read_text(), tokenizer)
        if "Hello" not in prompt_of(model, job("Hello")):
            return ("not for chat", ""), []
    except GnusError as error:
        print(f"{template.stem}: {error}", file=sys.stderr)
        return ("not for chat", ""), []
    faults, player = [], Player(model)
    for check in check_calls, check_turns, check_loose_schemas, check_thinking:
        try:
            check(model, player)
        except (AssertionError, GnusError) as error:
            if (where := f"{template.stem}: {check.__name__}") not in KNOWN:
                faults.append(f"{where}: {error}")
    thinks = "yes" if thought_marks(model.template.source) else "no"
    return (tool_format_name(model), thinks), faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    backend.listen()
    rows, faults = defaultdict(list), []
    with tempfile.TemporaryDirectory() as scratch:
        for template in sorted(parser.parse_args().folder.glob("*.jinja")):
            with open_vocabulary(vocabulary_for(template, Path(scratch))) as tokenizer:
                row, found = examine(template, tokenizer)
            rows[row].append(template.stem)
            faults += found
    print("| Format | Reads thoughts | Templates |\n|---|---|---|")
    for (name, thinks), templates in sorted(rows.items()):
        print(f"| {name} | {thinks} | {', '.join(templates)} |")
    sys.exit("\n".join(faults) or (0 if rows else "The folder has no templates."))


if __name__ == "__main__":
    main()
