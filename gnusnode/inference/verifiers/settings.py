"""The `verify.*` settings."""

from collections.abc import Mapping
from dataclasses import dataclass

from gnusnode.base.config_field import setting
from gnusnode.base.constants import ROLES, Role


@dataclass(frozen=True)
class CompilerSettings:
    """One external compiler."""

    command: tuple[str, ...] = setting(
        (), "A command that checks code, on standard input or in an argument `{file}.EXT`."
    )
    languages: tuple[str, ...] = setting(
        (), "The languages that the compiler checks. Empty, its own name."
    )


@dataclass(frozen=True)
class VerifySettings:
    """Roles, verifiers and repair."""

    roles: tuple[Role, ...] = setting(ROLES, "The roles that this node serves.", manifest=True)
    retries: int = setting(2, "How often a repair may ask the model again.", 0, 8, manifest=True)
    dry_runs: Mapping[str, tuple[str, ...]] = setting(
        {}, "A command that checks the tool's calls, given as JSON on standard input."
    )
    compilers: Mapping[str, CompilerSettings] = setting({}, "Compilers, analysers and tests.")
    command_timeout_s: float = setting(
        10.0, "Seconds until a dry run or compiler is killed.", 0.1, 600, manifest=True
    )
    command_memory_mb: int = setting(
        512, "Memory for each process of a dry run or compiler.", 16, manifest=True
    )
    judge: str = setting(
        "loaded", "The judge for `verifier_elm`: `loaded`, `peer`, or a second model."
    )
    judge_threshold: float = setting(
        0.5, "The judge's probability of yes that an answer needs.", 0, 1, manifest=True
    )
