"""Which tensor types a converted model gets."""

from dataclasses import dataclass
from typing import Literal

TensorType = Literal["F16", "Q8_0", "Q5_0", "Q4_0"]


@dataclass(frozen=True)
class Recipe:
    """The tensor types of one precision. Its `repr` is part of every cache key."""

    layers: TensorType
    embeddings: TensorType  # the output layer too
    spared: tuple[str, ...] = ()  # kinds of matrix in the layers that are kept at Q8_0

    def type_of(self, tensor: str) -> TensorType:
        """The type for a matrix with a GGUF name, such as `blk.3.attn_v.weight`."""
        if not tensor.startswith("blk."):
            return self.embeddings
        return "Q8_0" if tensor.split(".")[2] in self.spared else self.layers


PRECISIONS = {
    "f16": Recipe("F16", "F16"),
    "q8_0": Recipe("Q8_0", "Q8_0"),
    "q5_0_l": Recipe("Q5_0", "Q8_0", spared=("attn_k", "attn_v", "ffn_down")),
    "q5_0_m": Recipe("Q5_0", "Q8_0", spared=("attn_k", "attn_v")),
    "q5_0": Recipe("Q5_0", "Q8_0"),
    "q4_0": Recipe("Q4_0", "Q8_0"),
}
DEFAULT_PRECISION = "q5_0_m"
