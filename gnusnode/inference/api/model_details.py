"""What lists of models say about a loaded one."""

from collections import Counter
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from gguf import GGMLQuantizationType

from gnusnode.base.errors import ModelError
from gnusnode.inference.chat.prompt.thinking import thought_marks
from gnusnode.inference.model.embedding import EmbeddingModel
from gnusnode.inference.model.llama.gguf_reader import read_header
from gnusnode.inference.model.loading import Model


@dataclass(frozen=True)
class ModelDetails:
    """A model's facts, which outlast it. The defaults are those of a node that has no model."""

    name: str = "none"
    digest: str = "0" * 64
    size_bytes: int = 0
    context: int = 0
    hidden_size: int = 0
    capabilities: tuple[str, ...] = ("completion", "tools")
    architecture: str = "unknown"
    parameters: int = 0  # 0 if not known
    quantization: str = "unknown"

    @classmethod
    def of(cls, model: Model) -> "ModelDetails":
        thinks = ("thinking",) if thought_marks(model.template.source) else ()
        sizes = model.size_bytes, model.runtime.context, model.runtime.hidden_size
        details = cls(model.name, model.fingerprint.hex(), *sizes, cls.capabilities + thinks)
        return details._with_header(model.path)

    @classmethod
    def of_embedding(cls, model: EmbeddingModel) -> "ModelDetails":
        sizes = model.size_bytes, model.context, model.dimensions
        details = cls(model.name, model.fingerprint.hex(), *sizes, ("embedding",))
        return details._with_header(model.path)

    def _with_header(self, path: Path) -> "ModelDetails":
        try:
            header, weights = read_header(path), Counter[int]()
            for tensor in header.tensors.values():
                weights[tensor.ggml_type] += prod(tensor.shape)
            quantization = GGMLQuantizationType(weights.most_common(1)[0][0]).name
        except (ModelError, ValueError):  # the file is gone, or has a new type of tensor
            return self
        architecture = header.metadata["general.architecture"]
        return replace(
            self, architecture=architecture, parameters=weights.total(), quantization=quantization
        )


@dataclass(frozen=True)
class ListedModel:
    """The model, or an alias or a specialist of it, or the embedding model."""

    name: str
    details: ModelDetails
    created: float
    parent: str = ""  # of a specialist, as is the version
    version: int = 0
