"""Models, as Ollama lists and shows them."""

from dataclasses import dataclass

from gnusnode.api.model_details import ModelDetails
from gnusnode.api.ollama.writer import timestamp
from gnusnode.constants import Json

_NEVER = "2200-01-01T00:00:00Z"  # Ollama's commands show so far a date as "Forever"


@dataclass(frozen=True)
class ListedModel:
    """The model, or an alias or a specialist of it, or the embedding model."""

    name: str
    details: ModelDetails
    modified: float
    parent: str = ""

    def tag(self) -> Json:
        name = self.name if ":" in self.name else f"{self.name}:latest"
        return {
            "name": name,
            "model": name,
            "modified_at": timestamp(self.modified),
            "size": self.details.size_bytes,
            "digest": self.details.digest,
            "details": self._summary(),
        }

    def running(self) -> Json:
        loaded = {"expires_at": _NEVER, "size_vram": 0, "context_length": self.details.context}
        return {key: value for key, value in self.tag().items() if key != "modified_at"} | loaded

    def shown(self) -> Json:
        details, family = self.details, self.details.architecture
        return {
            "modelfile": f"FROM {self.name}\n",
            "parameters": f"num_ctx {details.context}",
            "template": "",  # Ollama's are in Go's language, and this model's is in Jinja
            "details": self._summary(),
            "model_info": {
                "general.architecture": family,
                "general.parameter_count": details.parameters,
                f"{family}.context_length": details.context,
                f"{family}.embedding_length": details.hidden_size,
            },
            "capabilities": details.capabilities,
            "modified_at": timestamp(self.modified),
        }

    def _summary(self) -> Json:
        details = self.details
        return {
            "parent_model": self.parent,
            "format": "gguf",
            "family": details.architecture,
            "families": [details.architecture],
            "parameter_size": f"{details.parameters / 1e6:.2f}M" if details.parameters else "",
            "quantization_level": details.quantization,
        }
