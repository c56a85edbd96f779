import json
import os

from gnusnode.cli.terminal import escape_controls
from tests.support.daemons import gnusnode

QUESTION = "What is the capital of France?"


def test_the_answer_is_the_same_with_a_daemon_and_without(daemon, new_home):
    served = gnusnode("ask", "--home", daemon.home, "--max-tokens", 12, input=QUESTION)
    sets = [f"--set={key}={value}" for key, value in daemon.settings.items()]
    alone = gnusnode("ask", "--home", new_home(), "--max-tokens", 12, *sets, *QUESTION.split())
    assert "Paris" in served.stdout
    assert (alone.returncode, alone.stdout) == (0, served.stdout)


def test_explain_marks_drafted_tokens_with_colour_or_without(daemon, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"const": "one two three"}))
    command = "ask", "Hi", "--home", daemon.home, "--schema", tmp_path / "schema.json", "--explain"
    plain = gnusnode(*command, env=os.environ | {"NO_COLOR": "1"})
    coloured = gnusnode(*command, env=os.environ | {"FORCE_COLOR": "1", "NO_COLOR": ""})
    assert plain.stdout.startswith('[schema_rule:"one two')
    assert coloured.stdout.startswith('\x1b[34m"one two')
    assert "schema_rule" in plain.stderr


def test_model_text_cannot_command_the_terminal(daemon, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"const": "\x9b2J\u202e"}))
    result = gnusnode("ask", "Hi", "--home", daemon.home, "--schema", tmp_path / "schema.json")
    assert result.stdout == '"\\x9b2J\\u202e"\n'
    assert escape_controls("a\x1b]0;title\x07\r\n\té") == "a\\x1b]0;title\\x07\\r\n\té"


def test_mistakes_are_named_without_a_traceback(daemon):
    for arguments, cause in (["Hi", "--temperature", 9], "temperature"), ([], "no question"):
        result = gnusnode("ask", "--home", daemon.home, *arguments, input="")
        assert result.returncode == 1
        assert cause in result.stderr and "Traceback" not in result.stderr
