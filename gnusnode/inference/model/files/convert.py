"""Turn a transformers checkpoint into a GGUF file, one tensor at a time and without torch."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

import gguf
import numpy as np

from gnusnode.base.constants import Json
from gnusnode.base.errors import ModelError
from gnusnode.inference.model.files.architectures import (
    Architecture,
    Array,
    Layout,
    TensorPlacement,
    architecture_of,
    computed_tensors,
    head_counts,
)
from gnusnode.inference.model.files.checkpoint import (
    damage_explained,
    open_shard,
    read_json,
    read_optional,
    unsupported,
)
from gnusnode.inference.model.files.names import PRECISIONS, Recipe, TensorType
from gnusnode.inference.model.files.quantise import BLOCK, quantise
from gnusnode.inference.model.files.vocabulary import describe_tokenizer
from gnusnode.inference.model.progress import Progress, unreported

_WEIGHTS_AT_ONCE = 50_000
_ADDED_MATRICES = ("position_embd.weight", "token_types.weight")  # llama.cpp adds only float32


@dataclass(frozen=True)
class _Tensor:
    name: str  # in the GGUF file
    shape: tuple[int, ...]
    read: Callable[[], Array]

    def kind(self, recipe: Recipe) -> TensorType | None:
        """None stands for float32."""
        if len(self.shape) == 1 or self.name in _ADDED_MATRICES:
            return None
        return recipe.type_of(self.name) if self.shape[-1] % BLOCK == 0 else "F16"


def convert(folder: Path, target: Path, recipe: Recipe, progress: Progress = unreported) -> None:
    """Write `target`. Equal checkpoints and recipes give equal bytes, wherever the folder is."""
    config, architecture = read_config(folder)
    generation = read_optional(folder / "generation_config.json")
    if architecture.needs_8_bits and recipe.layers != "F16":
        recipe = PRECISIONS["q8_0"]
    writer = gguf.GGUFWriter(target, architecture.name)
    try:
        with damage_explained(f"The checkpoint in {folder}"):
            _describe_network(writer, config)
            for describe in architecture.describe:
                describe(writer, config, folder)
            describe_tokenizer(writer, folder, config, (config | generation).get("eos_token_id"))
            _describe_sampling(writer, generation)
            _write_tensors(writer, _plan(folder, config, architecture), recipe, progress)
    except BaseException:
        target.unlink(missing_ok=True)
        raise
    finally:
        writer.close()


def read_config(folder: Path) -> tuple[Json, Architecture]:
    """The checkpoint's `config.json`, if it describes a network that can be converted."""
    config = read_json(folder / "config.json")
    with damage_explained(f"The checkpoint in {folder}"):
        return config, architecture_of(config)


def _describe_network(writer: gguf.GGUFWriter, config: Json) -> None:
    heads, _ = head_counts(config)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    # Granite 4 keeps `intermediate_size` for its experts.
    writer.add_feed_forward_length(
        config.get("shared_intermediate_size") or config["intermediate_size"]
    )
    writer.add_head_count(heads)


def _describe_sampling(writer: gguf.GGUFWriter, generation: Json) -> None:
    adders: dict[str, Callable[..., None]] = {
        "temperature": writer.add_sampling_temp,
        "top_p": writer.add_sampling_top_p,
        "top_k": writer.add_sampling_top_k,
        "min_p": writer.add_sampling_min_p,
    }
    for key, add in adders.items():
        if generation.get(key) is not None:
            add(generation[key])


def _plan(folder: Path, config: Json, architecture: Architecture) -> list[_Tensor]:
    layout = Layout(architecture, config["num_hidden_layers"], *head_counts(config))
    stored = [each for shard in folder.glob("model*.safetensors") for each in _list(shard, layout)]
    if not stored:
        raise ModelError(f"{folder} holds no model*.safetensors file with weights.")
    tensors = {tensor.name: tensor for tensor in stored}
    if config.get("tie_word_embeddings") and _repeats_embeddings(tensors):
        del tensors["output.weight"]  # llama.cpp then uses the embeddings
    for name, values in computed_tensors(config).items():
        tensors[name] = _Tensor(name, values.shape, values.copy)
    return [tensors[name] for name in sorted(tensors)]


def _list(shard: Path, layout: Layout) -> Iterator[_Tensor]:
    with open_shard(shard, "np") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    for key, shape in shapes.items():
        if any(part in key for part in layout.architecture.unused):
            continue
        if not (placements := layout.placements(key)):
            raise unsupported(f"the tensor {key}")
        for place in placements:
            read = partial(_read, shard, key, place, layout.architecture)
            yield _Tensor(place.name, (shape[0] // place.parts, *shape[1:]), read)


def _read(shard: Path, key: str, place: TensorPlacement, architecture: Architecture) -> Array:
    # Opened for each tensor, so that the pages of those before it do not stay in memory.
    with open_shard(shard, "np") as file:
        weights = place.take(file.get_tensor(key))
    if architecture.norm_offset and place.name.endswith("norm.weight"):
        return weights.astype(np.float32) + np.float32(architecture.norm_offset)
    return weights


def _repeats_embeddings(tensors: dict[str, _Tensor]) -> bool:
    if "output.weight" not in tensors:
        return False
    # By checksum, so that only one of the two largest tensors is in memory at a time.
    pair = tensors["output.weight"], tensors["token_embd.weight"]
    return len({hashlib.sha256(tensor.read().view(np.uint8).data).digest() for tensor in pair}) == 1


def _write_tensors(
    writer: gguf.GGUFWriter, tensors: list[_Tensor], recipe: Recipe, progress: Progress
) -> None:
    sizes = []
    for tensor in tensors:
        kind = gguf.GGMLQuantizationType[tensor.kind(recipe) or "F32"]
        weights_a_block, bytes_a_block = gguf.GGML_QUANT_SIZES[kind]
        sizes.append(prod(tensor.shape) // weights_a_block * bytes_a_block)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), sizes[-1], kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for index, tensor in enumerate(tensors):
        writer.write_tensor_data(_stored_form(tensor.read(), tensor.kind(recipe)))
        progress("Converting", sum(sizes[: index + 1]), sum(sizes))


def _stored_form(weights: Array, kind: TensorType | None) -> Array:
    if kind is None:
        return weights.astype(np.float32)
    step = max(1, _WEIGHTS_AT_ONCE // weights.shape[1])
    pieces = (weights[row : row + step] for row in range(0, len(weights), step))
    return np.concatenate([quantise(piece.astype(np.float32), kind) for piece in pieces])
