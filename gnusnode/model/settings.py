"""The `model.*` settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gnusnode.config_field import setting

DEFAULT_MODEL = "granite-4.0-350m"
NO_MODEL = "none"
AUTO = "auto"  # the name that `choose_model` replaces


@dataclass(frozen=True)
class ModelSettings:
    """The `[model]` table."""

    name: str = setting(
        AUTO, "A known name, hub id, folder or GGUF file; `none`; or `auto`, for the home's own."
    )
    default: str | None = setting(
        None, "What `auto` means in a home that has run no model. Unset, the fleet's, if any."
    )
    budget_mb: int | None = setting(None, "Refuse a larger model. Unset, over 350 warns.", 1)
    threads: int | None = setting(None, "Threads for a pass. Unset, one a core, up to 8.", 1, 256)
    context: int = setting(4096, "Tokens of KV cache, shared by all requests.", 64, 1 << 20)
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
    ] = setting("auto", "`stock` runs llama.cpp's own kernels. The others name one set of ours.")
    gpu_layers: int = setting(0, "Layers to offload to a GPU; -1 for all.", -1)
    template_file: Path | None = setting(None, "A Jinja chat template to use instead.")
    stop_tokens: tuple[str, ...] = setting((), "More tokens that end an answer.")
    temperature: float | None = setting(
        None, "Used where a request gives none. Unset, the model's; 0 for JSON and tools.", 0, 2
    )
    top_p: float | None = setting(
        None, "Used where a request gives none. Unset, the model's.", 0, 1
    )
    top_k: int | None = setting(None, "Likewise; 0 keeps every token.", 0)
    min_p: float | None = setting(None, "Likewise.", 0, 1)
    json_whitespace: Literal["spaced", "compact", "flexible"] = setting(
        "spaced", "Between JSON's parts: one space, none, or a bounded run of the model's choice."
    )
