"""The `model.*` settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gnusnode.base.config_field import setting

DEFAULT_MODEL = "granite-4.0-350m"
NO_MODEL = "none"
AUTO = "auto"  # the name that `choose_model` replaces


@dataclass(frozen=True)
class ModelSettings:
    """The `[model]` table."""

    name: str = setting(AUTO, "A known name, hub id, folder or GGUF file; `none`; or `auto`.")
    default: str | None = setting(None, "What `auto` means in a home that has run no model.")
    budget_mb: int | None = setting(
        None, "Refuse a larger model. Unset, one over 350 MB logs a warning.", 1, manifest=True
    )
    threads: int | None = setting(
        None, "Threads for a pass. Unset, one a core, up to 8.", 1, 256, manifest=True
    )
    context: int = setting(
        4096, "Tokens of KV cache, shared by all requests.", 64, 1 << 20, manifest=True
    )
    kernels: Literal[
        "auto",
        "stock",
        "avx2",
        "avx-vnni",
        "avx512",
        "avx512-vnni",
        "neon",
        "neon-dotprod",
        "neon-i8mm",
    ] = setting("auto", "Our kernels' instruction set, or `stock` for llama.cpp's.", manifest=True)
    gpu_layers: int = setting(0, "Layers to offload to a GPU; -1 for all.", -1, manifest=True)
    template_file: Path | None = setting(None, "A Jinja chat template to replace the model's.")
    stop_tokens: tuple[str, ...] = setting((), "More tokens that end an answer.", manifest=True)
    temperature: float | None = setting(
        None,
        "Default temperature. Unset, the model's or 0.8; 0 for JSON and tools.",
        0,
        2,
        manifest=True,
    )
    top_p: float | None = setting(
        None, "Default `top_p`. Unset, the model's or 0.95.", 0, 1, manifest=True
    )
    top_k: int | None = setting(
        None, "Default `top_k`; 0 keeps every token. Unset, the model's or 40.", 0, manifest=True
    )
    min_p: float | None = setting(
        None, "Default `min_p`. Unset, the model's or 0.05.", 0, 1, manifest=True
    )
    json_whitespace: Literal["spaced", "compact", "flexible"] = setting(
        "spaced",
        "Whitespace in JSON answers: one space, none, or the model's choice.",
        manifest=True,
    )
