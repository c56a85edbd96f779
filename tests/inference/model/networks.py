"""Tiny random networks as transformers builds them, which are the reference for conversion."""

from contextlib import closing
from pathlib import Path

import numpy as np

from gnusnode.inference.model.forward import Row
from gnusnode.inference.model.llama.kernel_selection import open_context
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.checkpoints import CONFIG, TOKENS, write_checkpoint

TEXT = np.random.default_rng(0).integers(len(TOKENS), size=40).tolist()
_GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.4,
    "logits_scaling": 4,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
NETWORKS = {
    "llama": {},
    "llama3": {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 64},
    "granite3": {"model_type": "granite", **_GRANITE},
    "granite4": {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 160,
        "tie_word_embeddings": True,
        **_GRANITE,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_local_base_freq": 100.0,
        "final_logit_softcapping": 3.0,
    },
}


def write_network(folder: Path, name: str):
    """Saves a checkpoint, and returns its torch module."""
    from transformers import AutoConfig, AutoModelForCausalLM  # takes seconds

    config = AutoConfig.for_model(**CONFIG | {"num_hidden_layers": 2} | NETWORKS[name])
    network = AutoModelForCausalLM.from_config(config).eval()
    randomise(network.parameters())
    network.save_pretrained(write_checkpoint(folder))
    return network


def randomise(parameters) -> None:
    """transformers starts norms at 1 and biases at 0, which would hide a mistake in them."""
    import torch

    torch.manual_seed(1)
    for weights in parameters:
        torch.nn.init.normal_(weights, std=0.1 if weights.ndim == 2 else 1)


def reference_logits(network) -> np.ndarray:
    import torch

    with torch.no_grad():
        return network(torch.tensor([TEXT]), use_cache=False).logits[0].numpy()


def our_logits(model: Path, adapter: Path | None = None) -> np.ndarray:
    settings = ModelSettings(threads=1, context=256, kernels="stock")
    with closing(open_context(model, settings)) as runtime:
        handle = runtime.load_adapter(adapter) if adapter else None
        rows = [Row(token, at, (0,), True, handle) for at, token in enumerate(TEXT)]
        return runtime.run(rows).logits.copy()


def distance(logits: np.ndarray, expected: np.ndarray) -> float:
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)
