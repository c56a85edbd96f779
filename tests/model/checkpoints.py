"""A tiny transformers checkpoint with random weights, and its forward pass in plain numpy."""

import json
from pathlib import Path

import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import load_file, save_file

WIDTH, INNER, HEADS, KV_HEADS, THETA = 128, 96, 4, 2, 5000.0
HEAD = WIDTH // HEADS
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TOKENS = [*CONTROLS, *bytes_to_unicode().values(), "ab"]
LAYER = "model.layers.0."
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


def write_checkpoint(folder: Path, **config) -> Path:
    folder.mkdir(parents=True)
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": 1,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_theta": THETA,
        "vocab_size": len(TOKENS),
    } | config
    tokenizer = {
        "pre_tokenizer": {"type": "ByteLevel"},
        "added_tokens": [{"id": i, "content": c, "special": True} for i, c in enumerate(CONTROLS)],
        "model": {
            "type": "BPE",
            "vocab": {text: token for token, text in enumerate(TOKENS)},
            "merges": [["a", "b"]],
        },
    }
    options = {"bos_token": CONTROLS[0], "eos_token": CONTROLS[2], "chat_template": TEMPLATE}
    options["add_bos_token"] = True
    for name, contents in (
        ("config", config),
        ("tokenizer", tokenizer),
        ("tokenizer_config", options),
    ):
        (folder / f"{name}.json").write_text(json.dumps(contents))
    save_file(_weights(biased=config["model_type"] == "qwen2"), folder / "model.safetensors")
    return folder


def _weights(biased: bool) -> dict[str, np.ndarray]:
    attention = {"q": WIDTH, "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD}
    shapes = {
        "model.embed_tokens.weight": (len(TOKENS), WIDTH),
        "model.norm.weight": (WIDTH,),
        LAYER + "input_layernorm.weight": (WIDTH,),
        LAYER + "post_attention_layernorm.weight": (WIDTH,),
        LAYER + "self_attn.o_proj.weight": (WIDTH, WIDTH),
        LAYER + "mlp.gate_proj.weight": (INNER, WIDTH),
        LAYER + "mlp.up_proj.weight": (INNER, WIDTH),
        LAYER + "mlp.down_proj.weight": (WIDTH, INNER),
    }
    for name, rows in attention.items():
        shapes[f"{LAYER}self_attn.{name}_proj.weight"] = (rows, WIDTH)
        if biased:
            shapes[f"{LAYER}self_attn.{name}_proj.bias"] = (rows,)
    chance = np.random.default_rng(1)
    return {
        key: chance.normal(0, 0.1 if len(shape) == 2 else 1, shape).astype(np.float32)
        for key, shape in shapes.items()
    }


def reference_logits(folder: Path, tokens: list[int]) -> np.ndarray:
    """As transformers defines Llama and Qwen2."""
    weights = load_file(folder / "model.safetensors")
    count = len(tokens)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[name + ".weight"]

    def linear(x, name):
        return x @ weights[f"{LAYER}{name}.weight"].T + weights.get(f"{LAYER}{name}.bias", 0)

    def heads(x, name):
        split = linear(x, f"self_attn.{name}_proj").reshape(count, -1, HEAD).swapaxes(0, 1)
        return split.repeat(HEADS // len(split), axis=0)

    def rotated(x):
        angles = np.tile(np.outer(range(count), THETA ** -np.arange(0, 1, 2 / HEAD)), 2)
        first, second = np.split(x, 2, axis=-1)
        return x * np.cos(angles) + np.concatenate([-second, first], -1) * np.sin(angles)

    x = weights["model.embed_tokens.weight"][tokens]
    h = norm(x, LAYER + "input_layernorm")
    attention = np.tril(np.exp(rotated(heads(h, "q")) @ rotated(heads(h, "k")).mT / HEAD**0.5))
    read = attention / attention.sum(-1, keepdims=True) @ heads(h, "v")
    x = x + linear(read.swapaxes(0, 1).reshape(count, WIDTH), "self_attn.o_proj")
    h = norm(x, LAYER + "post_attention_layernorm")
    gate = linear(h, "mlp.gate_proj")
    x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, "mlp.up_proj"), "mlp.down_proj")
    return norm(x, "model.norm") @ weights["model.embed_tokens.weight"].T
