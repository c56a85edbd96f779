"""Read a LoRA adapter from a folder that the `peft` library saved."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from gnusnode.base.constants import Json
from gnusnode.base.errors import ModelError, explained
from gnusnode.inference.model.files.architectures import ARCHITECTURES, Layout
from gnusnode.inference.model.files.checkpoint import damage_explained, open_shard, read_json
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.llama.gguf_reader import GgufHeader, read_header
from gnusnode.inference.model.lora import MAX_RANK, LoraWeights

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")
# With any of these, the adapter does more than add `B @ A` to the weights of linear layers.
_UNSERVED_OPTIONS = (
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# The others, such as PiSSA and LoftQ, change the base model's weights too.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica")


def read_peft(folder: Path, model_path: Path) -> LoraWeights:
    """The adapter in the names and layout of the GGUF model at `model_path`."""
    config = _read_config(folder)
    model = read_header(model_path)
    layout = _layout_of(model)
    tensors: dict[str, tuple[Floats, Floats]] = {}
    with damage_explained(f"The adapter in {folder}"):
        for module, (a, b) in _read_matrices(folder).items():
            placements = layout.placements(f"{module}.weight")
            if not placements or any(place.name not in model.tensors for place in placements):
                raise _misfit(folder, config, f"this model has no weights of its own for {module}")
            outputs, inputs = model.tensors[placements[0].name].shape
            wanted, given = (outputs * len(placements), inputs), (len(b), a.shape[1])
            if given != wanted:
                raise _misfit(folder, config, f"its {module} is {given}, and this model's {wanted}")
            scaled = b * np.float32(_scale(config, module, rank=len(a)))
            tensors |= {place.name: (a, place.take(scaled)) for place in placements}
    # An alpha of 0 means a scale of 1. PEFT's may differ by module, so it is already in each B.
    return LoraWeights(layout.architecture.name, 0.0, tensors)


def _read_config(folder: Path) -> Json:
    config: Json = read_json(folder / _CONFIG)
    if "lora_parameters" in config or (folder / "adapters.safetensors").exists():
        raise ModelError(
            f"The adapter in {folder} was saved by mlx-lm, and only PEFT's format and GGUF are "
            "read. Convert it to one of those, or merge it with `mlx_lm.fuse` and name that model."
        )
    used = [option for option in _UNSERVED_OPTIONS if config.get(option)]
    for option, served in (
        ("peft_type", ("LORA",)),
        ("bias", ("none",)),
        ("init_lora_weights", _PLAIN_INITIALISATIONS),
    ):
        if config.get(option, served[0]) not in served:
            used.append(f"{option}={config[option]}")
    if used:
        raise ModelError(
            f"The adapter in {folder} uses {', '.join(used)}, and only plain LoRA is served. "
            "Train it without, or merge it into its model and name that."
        )
    return config


def _layout_of(model: GgufHeader) -> Layout:
    name = model.metadata.get("general.architecture")
    architecture = next((row for row in ARCHITECTURES if row.name == name), None)
    if architecture is None:
        raise ModelError(
            f"Cannot import a PEFT adapter for a model of the {name} architecture. "
            "Convert it to a GGUF file with llama.cpp's convert_lora_to_gguf.py."
        )
    layers, heads, kv_heads = (
        model.metadata.get(f"{name}.{key}") or 0
        for key in ("block_count", "attention.head_count", "attention.head_count_kv")
    )
    return Layout(architecture, layers, heads, kv_heads or heads)


def _read_matrices(folder: Path) -> dict[str, tuple[Floats, Floats]]:
    """Each module's A and B."""
    path = folder / _WEIGHTS
    if not path.is_file():
        raise ModelError(f"{folder} has no {_WEIGHTS}. Save the adapter as safetensors.")
    with explained(f"Cannot read {path}", ModelError), open_shard(path, "np") as file:
        modules = dict.fromkeys(_module_of(key, path) for key in file.keys())  # noqa: SIM118
        if not modules:
            raise ValueError("it has no weights")
        return {module: _read_pair(file, module) for module in modules}


def _module_of(key: str, path: Path) -> str:
    if not (match := _KEY.fullmatch(key)):
        raise ModelError(f"{path} holds {key}. Only LoRA matrices of linear layers are served.")
    return match["module"]


def _read_pair(file: Any, module: str) -> tuple[Floats, Floats]:
    keys = (f"base_model.model.{module}.lora_{side}.weight" for side in "AB")
    a, b = (file.get_tensor(key).astype(np.float32) for key in keys)
    if (a.ndim, b.ndim) != (2, 2) or len(a) != b.shape[1]:
        raise ValueError(f"the matrices of {module} are {a.shape} and {b.shape}.")
    if len(a) > MAX_RANK:
        raise ModelError(f"The adapter has rank {len(a)} for {module}; the limit is {MAX_RANK}.")
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise ValueError(f"some weights of {module} are not numbers.")
    return a, b


def _scale(config: Json, module: str, rank: int) -> float:
    if (declared := _for_module(config, "rank_pattern", "r", module)) != rank:
        raise ValueError(f"{module} has rank {rank}, and {_CONFIG} says {declared}.")
    alpha = _for_module(config, "alpha_pattern", "lora_alpha", module)
    if not math.isfinite(alpha):
        raise ValueError(f"{module} has an alpha of {alpha}.")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _for_module(config: Json, patterns: str, otherwise: str, module: str) -> float:
    """As in PEFT, the first pattern counts that matches the module's name from any dot on."""
    given = (config.get(patterns) or {}).items()
    matching = (value for pattern, value in given if re.fullmatch(rf"(.*\.)?({pattern})", module))
    found: float = next(matching, config[otherwise])
    return found


def _misfit(folder: Path, config: Json, cause: str) -> ModelError:
    base = config.get("base_model_name_or_path")
    made_for = f" It was made for {base}." if base else ""
    return ModelError(f"The adapter in {folder} does not fit: {cause}.{made_for}")
