"""Rewrites a dense Granite 4.0 checkpoint as the plain Granite that it is.

Its configuration calls it a hybrid, which optimum-intel exports with no input for positions.
OpenVINO's paged attention, which its prefix cache and prompt lookup need, then writes nonsense.
"""

import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  It gives numpy bfloat16.
import numpy as np
from safetensors.numpy import load_file, save_file


def as_plain_granite(checkpoint: Path, out: Path) -> Path:
    """`out`, with the same model. Any other kind of model is left where it is."""
    config = json.loads((checkpoint / "config.json").read_text())
    if config["model_type"] != "granitemoehybrid":
        return checkpoint
    if config["num_local_experts"] or set(config["layer_types"]) != {"attention"}:
        return checkpoint
    shutil.copytree(checkpoint, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    del config["layer_types"]
    config |= {
        "architectures": ["GraniteForCausalLM"],
        "model_type": "granite",
        "intermediate_size": config["shared_intermediate_size"],
    }
    (out / "config.json").write_text(json.dumps(config))
    weights = {}
    for file in checkpoint.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            weights |= _renamed(name, tensor)
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    return out


def _renamed(name: str, tensor: np.ndarray) -> dict[str, np.ndarray]:
    layer, _, kind = name.partition(".shared_mlp.")
    if kind == "input_linear.weight":
        gate, up = np.split(tensor, 2)
        return {f"{layer}.mlp.gate_proj.weight": gate, f"{layer}.mlp.up_proj.weight": up}
    if kind == "output_linear.weight":
        return {f"{layer}.mlp.down_proj.weight": tensor}
    return {name: tensor}
