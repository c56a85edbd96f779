import numpy as np
import pytest
from safetensors.numpy import load_file

from gnusnode.inference.model.files.architectures import ARCHITECTURES, Layout, head_counts
from gnusnode.inference.model.files.convert import read_config
from tests.inference.model.checkpoints import CONFIG, THETA, converted, edit_json
from tests.inference.model.networks import (
    LLAMA3_ROPE,
    NETWORKS,
    distance,
    our_logits,
    reference_logits,
    write_network,
)


@pytest.mark.parametrize("name", NETWORKS)
def test_llama_cpp_computes_what_transformers_does(tmp_path, name):
    expected = reference_logits(write_network(tmp_path / "tiny", name))
    assert distance(our_logits(converted(tmp_path / "tiny", "f16")), expected) < 0.005


def test_every_type_of_language_model_in_the_table_is_compared():
    compared = {(CONFIG | changes)["model_type"] for changes in NETWORKS.values()}
    assert {each for row in ARCHITECTURES for each in row.model_types} == compared | {"bert"}


def test_rounding_to_five_bits_stays_close(tmp_path):
    expected = reference_logits(write_network(tmp_path / "tiny", "llama"))
    assert distance(our_logits(converted(tmp_path / "tiny", "q5_0_m")), expected) < 0.15


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("llama3", {"rope_scaling": LLAMA3_ROPE}),
        ("gemma3", {"rope_local_base_freq": 100, "layer_types": None, "sliding_window_pattern": 2}),
    ],
)
def test_a_config_as_transformers_4_wrote_it_gives_the_same_logits(tmp_path, name, older):
    expected = reference_logits(write_network(folder := tmp_path / "tiny", name))
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=THETA, **older)
    assert distance(our_logits(converted(folder, "f16")), expected) < 0.005


def test_the_layout_gives_back_the_tensors_that_it_took(tmp_path):
    write_network(tmp_path / "tiny", "granite4")
    config, architecture = read_config(tmp_path / "tiny")
    layout = Layout(architecture, config["num_hidden_layers"], *head_counts(config))
    for key, weights in load_file(tmp_path / "tiny/model.safetensors").items():
        parts = [place.restore(place.take(weights)) for place in layout.placements(key)]
        assert np.array_equal(np.concatenate(parts), weights)
