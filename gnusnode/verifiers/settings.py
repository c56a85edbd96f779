"""The `verify.*` settings."""

from collections.abc import Mapping
from dataclasses import dataclass

from gnusnode.config_field import setting
from gnusnode.constants import ROLES, Role


@dataclass(frozen=True)
class CompilerSettings:
    """One external compiler."""

    command: tuple[str, ...] = setting(
        (), "Gets the code on standard input, and as a file where an argument is `{file}.EXT`."
    )
    languages: tuple[str, ...] = setting((), "The code blocks it checks. Empty means its own name.")


@dataclass(frozen=True)
class VerifySettings:
    """Roles, verifiers and repair."""

    roles: tuple[Role, ...] = setting(ROLES, "The roles that this node serves.")
    retries: int = setting(2, "How often `repair` may ask again.", 0, 8)
    dry_runs: Mapping[str, tuple[str, ...]] = setting(
        {}, "A command for each tool. It gets a call's arguments as JSON on standard input."
    )
    compilers: Mapping[str, CompilerSettings] = setting({}, "Compilers, analysers and tests.")
    command_timeout_s: float = setting(10.0, "A command that runs longer is killed.", 0.1, 600)
    command_memory_mb: int = setting(512, "What each process of a command may allocate.", 16)
    judge: str = setting(
        "loaded", "Who is `verifier_elm`: `loaded`, `peer`, or a second model's name or file."
    )
    judge_threshold: float = setting(0.5, "The judge's least chance of yes that passes.", 0, 1)
