"""Tiny transformers checkpoints with random weights."""

import json
from pathlib import Path

import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

from gnusnode.inference.model.files.convert import convert
from gnusnode.inference.model.files.names import PRECISIONS

WIDTH, INNER, HEADS, KV_HEADS, THETA = 128, 96, 4, 2, 5000.0
HEAD = WIDTH // HEADS
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TOKENS = [*CONTROLS, *bytes_to_unicode().values(), "ab"]
LAYER = "model.layers.0."
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
CONFIG = {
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
}


def write_checkpoint(folder: Path, **config) -> Path:
    """One layer of Llama, written without torch."""
    folder.mkdir(parents=True)
    config = CONFIG | config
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
    save_file(_weights(), folder / "model.safetensors")
    return folder


def _weights() -> dict[str, np.ndarray]:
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
    chance = np.random.default_rng(1)
    return {
        key: chance.normal(0, 0.1 if len(shape) == 2 else 1, shape).astype(np.float32)
        for key, shape in shapes.items()
    }


def edit_json(path: Path, **changes) -> None:
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def converted(folder: Path, precision: str = "q5_0_m") -> Path:
    convert(folder, folder.with_suffix(".gguf"), PRECISIONS[precision])
    return folder.with_suffix(".gguf")
