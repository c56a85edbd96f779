import pytest

from gnusnode.inference.model.messages import Message
from gnusnode.inference.verifiers.command_runner import CommandRunner
from gnusnode.inference.verifiers.compiler import CodeBlock, Compiler, find_blocks
from gnusnode.inference.verifiers.settings import CompilerSettings, VerifySettings
from gnusnode.inference.verifiers.verifier import VerifierInput


def case(prompt, answer, named=False):
    return VerifierInput((Message("user", prompt),), answer, named=named)


@pytest.mark.parametrize(
    ("answer", "blocks"),
    [
        ("Here:\r\n```Py\r\nx = 1\r\n```\r\nIt prints:\n```\n1\n```", [("python", "x = 1\r\n")]),
        ("```sql\nSELECT a FROM", [("sql", "SELECT a FROM")]),
        ("````python\ns = '''\n```\n'''\n````", [("python", "s = '''\n```\n'''\n")]),
        ("```\nimport os\n```", [("python", "import os\n")]),
        ("SELECT 1", [("sql", "SELECT 1")]),
        ("```python\n>>> 1 + 1\n2\n```", []),
        ("Select any option, and with it import your data.", []),
    ],
)
def test_code_is_found_with_its_language(answer, blocks):
    assert find_blocks(answer) == [CodeBlock(*block) for block in blocks]


async def test_prose_about_code_is_judged_only_if_the_request_named_the_verifier(checker):
    compiler = Compiler(checker, CommandRunner(VerifySettings()), {})
    assert await compiler(case("What is SQL?", "A language.")) is None
    assert (
        await compiler(case("Write SQL.", "I cannot.", named=True))
    ).failure_kind == "no sql code"
    assert (await compiler(case("Write it.", "I cannot.", named=True))).failure_kind == "no code"
    assert (await compiler(case("Write Python.", "print(1)", named=True))).ok


async def test_a_language_with_no_compiler_never_passes(checker):
    compiler = Compiler(checker, CommandRunner(VerifySettings()), {})
    assert await compiler(case("", "```rust\nfn\n```")) is None
    found = await compiler(case("", "```rust\nfn\n```", named=True))
    assert not found.ok and "no command for rust" in found.detail


async def test_the_operators_commands_check_any_language_after_the_built_in_parser(checker):
    compilers = {
        "bash": CompilerSettings(("sh", "-n")),
        "documented": CompilerSettings(("grep", "-q", '"""'), languages=("py",)),
    }
    compiler = Compiler(checker, CommandRunner(VerifySettings()), compilers)

    async def failure_kind(language, code):
        return (await compiler(case("", f"```{language}\n{code}\n```"))).failure_kind

    assert await failure_kind("sh", "if true; then :; fi") == ""
    assert await failure_kind("sh", "if true; then") == "bash"
    assert await failure_kind("python", '"""Nothing."""') == ""
    assert await failure_kind("python", "pass") == "documented"
    assert (await failure_kind("python", "def")).startswith("python")
