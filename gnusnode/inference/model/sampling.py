"""How a model is sampled where a request does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gnusnode.inference.model.settings import ModelSettings

# Each field's key under `general.sampling`, its type, and its largest value.
_METADATA: dict[str, tuple[str, type, float]] = {
    "temperature": ("temp", float, 2),
    "top_p": ("top_p", float, 1),
    "top_k": ("top_k", int, 1 << 31),
    "min_p": ("min_p", float, 1),
}


@dataclass(frozen=True)
class RecommendedSampling:
    """The sampling that a model's makers recommend. By default it is the plain distribution."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0

    @classmethod
    def read(cls, metadata: Mapping[str, Any]) -> "RecommendedSampling":
        """From a GGUF file's metadata, leaving out any value that a request could not give.

        A file that recommends nothing gets llama-server's defaults: a small model's long tail
        holds stray tokens, and a draw without it needs only half of the output layer.
        """
        found: dict[str, Any] = {}
        for name, (key, kind, most) in _METADATA.items():
            value: Any = metadata.get(f"general.sampling.{key}")
            if type(value) in (int, kind) and 0 <= value <= most:
                found[name] = round(value, 6)  # as it was written, before float32 held it
        return cls(**found) if found else cls(temperature=0.8, top_p=0.95, top_k=40, min_p=0.05)

    def overridden(self, settings: ModelSettings) -> "RecommendedSampling":
        """With whatever the operator has set in its place."""
        given = {name: getattr(settings, name) for name in _METADATA}
        return replace(self, **{name: value for name, value in given.items() if value is not None})
