import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.files.peft import read_peft
from gnusnode.inference.model.lora import write_lora
from tests.inference.model.checkpoints import converted, edit_json
from tests.inference.model.networks import (
    distance,
    our_logits,
    randomise,
    reference_logits,
    write_network,
)

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"layers\.1\..*_proj": 8},
    "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 1, "o_proj": 9},
}


def write_adapter(folder, network, **options):
    from peft import LoraConfig, get_peft_model

    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    adapted = get_peft_model(network, LoraConfig(**usual | options)).eval()
    randomise(weights for name, weights in adapted.named_parameters() if "lora_" in name)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", PATTERNS),
        ("granite4", {"use_rslora": True}),
        ("qwen3", {"target_modules": ["q_proj", "v_proj"]}),
        ("gemma3", {}),
    ],
)
def test_an_imported_adapter_gives_pefts_logits(tmp_path, name, options):
    network = write_network(tmp_path / "tiny", name)
    bare, model = reference_logits(network), converted(tmp_path / "tiny", "f16")
    expected = reference_logits(write_adapter(tmp_path / "peft", network, **options))
    write_lora(tmp_path / "lora.gguf", read_peft(tmp_path / "peft", model), {})
    assert distance(our_logits(model, tmp_path / "lora.gguf"), expected) < 0.005
    assert distance(bare, expected) > 0.1


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    write_adapter(root / "peft", write_network(root / "tiny", "llama"))
    return root / "peft", converted(root / "tiny")


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound[0], tmp_path / "peft")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"modules_to_save": ["lm_head"]}, "uses modules_to_save"),
        ({"bias": "all"}, "uses bias=all"),
        ({"init_lora_weights": "pissa"}, "uses init_lora_weights=pissa"),
        ({"peft_type": "IA3"}, "uses peft_type=IA3"),
        ({"r": 16}, "rank 4, and adapter_config.json says 16"),
        ({"lora_alpha": "6"}, "damaged"),
        ({"lora_alpha": float("inf")}, "alpha of inf"),
        ({"alpha_pattern": {"(": 1}}, "damaged"),
    ],
)
def test_an_option_that_cannot_be_served_is_named(sound, folder, changes, cause):
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        read_peft(folder, sound[1])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "damaged.*q_proj.lora_B"),
        ({f"{QUERY}.lora_B.weight": np.ones((128, 5))}, r"damaged.*\(128, 5\)"),
        ({f"{QUERY}.lora_A.weight": np.full((4, 128), np.nan)}, "q_proj are not numbers"),
        ({f"{QUERY}.lora_A.weight": np.ones((4, 64))}, r"is \(128, 64\).*\(128, 128\).*for a/b"),
        ({f"{QUERY}.lora_magnitude_vector": np.ones(128)}, "holds .*lora_magnitude_vector"),
        (
            {f"{QUERY.replace('0', '2')}.lora_{side}.weight": np.ones((4, 4)) for side in "AB"},
            "no weights of its own for model.layers.2",
        ),
    ],
)
def test_weights_that_are_damaged_or_another_models_are_named(sound, folder, changes, cause):
    edit_json(folder / "adapter_config.json", base_model_name_or_path="a/b")
    path = folder / "adapter_model.safetensors"
    save_file({k: v for k, v in (load_file(path) | changes).items() if v is not None}, path)
    with pytest.raises(ModelError, match=cause):
        read_peft(folder, sound[1])


@pytest.mark.parametrize(
    ("file", "kept", "cause"),
    [
        ("adapter_config.json", None, "Cannot read .*adapter_config.json"),
        ("adapter_config.json", 20, "not JSON"),
        ("adapter_model.safetensors", None, "no adapter_model.safetensors"),
        ("adapter_model.safetensors", -1, "damaged"),
    ],
)
def test_a_missing_or_cut_file_is_named(sound, folder, file, kept, cause):
    path = folder / file
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=cause):
        read_peft(folder, sound[1])
