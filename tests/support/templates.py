"""Short chat templates, one for each way in which real ones differ."""

# Every marker below is a control token in the vocabulary that goes with these.
CONTROLS = ["<|im_end|>", "<|im_start|>", "<|tool_call_start|>", "<|tool_call_end|>"]
CONTROLS += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|python_tag|>"]

LIST = "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"


def chat(calls="", *, top=LIST, end=""):
    """ChatML, with `calls` after an assistant's content and `end` after the last header."""
    return (
        top + "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "<|im_start|>{{ 'assistant\\n' }}" + end
    )


def each_call(text, between=""):
    loop = "{% for call in m.tool_calls | map(attribute='function') %}"
    return f"{loop}{{{{ '{between}' if not loop.first }}}}{text}{{% endfor %}}"


def each_argument(text, between=""):
    loop = "{% for key, value in call.arguments.items() %}"
    return f"{loop}{{{{ '{between}' if not loop.first }}}}{text}{{% endfor %}}"


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"


_NAMED = '{"name": "{{ call.name }}", "KEY": {{ call.arguments | tojson }}}'
_TAGGED = each_call(f"<tool_call>\n{_NAMED.replace('KEY', 'arguments')}\n</tool_call>", "\\n")
_PYTHON = each_call("{{ call.name }}(" + each_argument("{{ key }}='{{ value }}'", ", ") + ")", ", ")
_PARAMETERS = each_argument("<parameter={{ key }}>\n{{ value }}\n</parameter>\n")
_GEMMA = each_argument('{{ key }}:<|"|>{{ value }}<|"|>', ",")

FORMATS = {
    "json": chat(_TAGGED),
    "bare-json": chat(
        refusing("m.tool_calls | length > 1") + each_call(_NAMED.replace("KEY", "parameters"))
    ),
    "python": chat(f"<|tool_call_start|>[{_PYTHON}]<|tool_call_end|>"),
    "xml": chat(
        each_call(
            "<tool_call>\n<function={{ call.name }}>\n" + _PARAMETERS + "</function>\n</tool_call>",
            "\\n",
        )
    ),
    "gemma": chat(each_call("<|tool_call>call:{{ call.name + '{' }}" + _GEMMA + "}<tool_call|>")),
    "fallback": chat(top=""),
}
WRITES_NO_CALLS = chat(top="List of tools: " + LIST)  # as LFM2's
SHOWS_NO_TOOLS = chat(top="Reasoning Mode: off")  # as a widespread copy of SmolLM3's

THINKS = {
    "if it likes": chat(_TAGGED, end="{{ '<think></think>' if enable_thinking is false }}"),
    "at once": chat(_TAGGED, end="<think>{{ '</think>' if enable_thinking is false }}"),
    "with no switch": chat(_TAGGED, end="<think>"),
}
THINKS_IN_A_CHANNEL = chat(
    _TAGGED, end="{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}"
)

# As Gemma 3's: one system message at most, then the user and the assistant in turn.
ALTERNATES = chat(
    top="{% for m in messages[1 if messages[0].role == 'system' else 0:] %}"
    + refusing("m.role != loop.cycle('user', 'assistant')")
    + "{% endfor %}"
)
HAS_NO_SYSTEM = refusing("messages[0].role == 'system'") + ALTERNATES
