"""Python: compile it to byte code, which is thrown away."""

import textwrap

from gnusnode.verifiers.verifier import CheckResult


def check_python(code: str, _prompt: str) -> CheckResult:
    try:
        compile(textwrap.dedent(code), "<answer>", "exec", dont_inherit=True)
    except SyntaxError as error:
        kind = error.msg.partition(" (")[0].partition(" on line")[0]
        return CheckResult(False, f"Python, line {error.lineno}: {error.msg}.", f"python {kind}")
    except (ValueError, RecursionError, MemoryError) as error:
        return CheckResult(
            False, f"Python: {str(error) or 'nested too deeply'}.", "python unreadable"
        )
    return CheckResult(True, "Python compiles.")
