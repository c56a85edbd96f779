import gc
import pickle
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from gnusnode.base.errors import ModelError
from gnusnode.base.home import Home
from gnusnode.inference.drafters.drafter import DraftRequest
from gnusnode.inference.drafters.heads import file_format
from gnusnode.inference.drafters.heads.store import HeadKey
from gnusnode.inference.vtg.types import GraphScope
from tests.support.engines import DECISIONS
from tests.support.trained_heads import heads_in, trained_heads

MTP = HeadKey("default", "frozen_micro_mtp", None)


@pytest.fixture
def trained(model):
    return trained_heads(model)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


SPOILED = {
    "whole safetensors": lambda trained, data: data[:-9],
    "not a whole": lambda trained, data: pickle.dumps({"weights": [1.0]}),
    "checksum": lambda trained, data: flipped(data, len(data) // 2),
    "not a gnusnode head": lambda trained, data: safetensors.numpy.save({"w": np.zeros(3)}),
    "format 2": lambda trained, data: data.replace(b'"gnusnode":"1 ', b'"gnusnode":"2 '),
    "larger than": lambda trained, data: data + bytes(file_format.MAX_BYTES),
    "trained for model 0000": lambda trained, data: trained.altered(
        relabel=lambda label: replace(label, model="0" * 64)
    ),
    "label is wrong": lambda trained, data: trained.altered(
        relabel=lambda label: replace(label, shape=replace(label.shape, width=4096))
    ),
    "cue has the wrong shape": lambda trained, data: trained.altered(cue=np.transpose),
    "state holds a weight": lambda trained, data: trained.altered(state=lambda w: w * np.nan),
    "do not fit": lambda trained, data: trained.altered(shortlist=lambda tokens: tokens + 10**6),
    "name must be": lambda trained, data: trained.files["micro_diffusion"],
}


@pytest.mark.parametrize("cause", SPOILED)
def test_a_bad_file_is_refused_by_name_and_the_rest_still_load(model, trained, tmp_path, cause):
    heads = heads_in(tmp_path, model, trained.files["tiny_causal_tree"])
    heads.path(MTP).write_bytes(SPOILED[cause](trained, trained.files["frozen_micro_mtp"]))
    heads.reload()
    assert cause in heads.refused[heads.path(MTP)]
    assert heads.loaded == {"tiny_causal_tree"}


def test_no_damage_to_the_header_goes_unnoticed_or_raises_anything_else(trained):
    data, draw = trained.files["micro_diffusion"], random.Random(0)
    for _ in range(40):
        with pytest.raises(ModelError):
            file_format.decode(flipped(data, draw.randrange(int.from_bytes(data[:8], "little"))))


def test_a_role_gets_its_own_head_unless_the_policy_prefers_the_general_one(
    model, trained, tmp_path
):
    for_code = trained.altered(relabel=lambda label: replace(label, role="code"))
    heads = heads_in(tmp_path, model, for_code)

    def chosen(role, preference="role"):
        draft_request = DraftRequest(
            GraphScope("default", "", role), (), (), replace(DECISIONS, head=preference)
        )
        head = heads.choose("frozen_micro_mtp", draft_request)
        return head and (head.label.role or "general")

    assert [chosen("code", "general"), chosen("formatter")] == ["code", None]
    heads.install("default", trained.files["frozen_micro_mtp"])
    assert [chosen("code"), chosen("code", "general")] == ["code", "general"]
    assert chosen("formatter") == "general"


def test_the_budget_holds_when_installing_and_when_loading(model, trained, tmp_path):
    first, second = trained.files["frozen_micro_mtp"], trained.files["tiny_causal_tree"]
    budget_mb = len(first) // 10**6 + 1
    heads = heads_in(tmp_path, model, first, first, budget_mb=budget_mb)
    with pytest.raises(ModelError, match=r"heads\.budget_mb"):
        heads.install("default", second)
    heads_in(tmp_path, model, second)
    heads.reload()
    assert len(heads.held) == len(heads.refused) == 1


def test_heads_are_loaded_once_and_map_no_more_of_the_model(model, trained, tmp_path):
    def mappings():
        return Path("/proc/self/maps").read_text().count(model.path.name)

    gc.collect()
    before = mappings()
    heads = heads_in(tmp_path, model, trained.files["frozen_micro_mtp"])
    head = heads.held[MTP]
    heads.reload()
    assert heads.held[MTP] is head
    assert mappings() <= before


def test_a_tenant_of_any_name_keeps_its_heads_in_the_home_until_it_is_forgotten(
    model, trained, tmp_path
):
    heads_in(tmp_path, model, trained.files["micro_diffusion"], tenant="../a b")
    assert Home(tmp_path).tenant_folder("heads", "../a b").parent == tmp_path / "heads"
    heads = heads_in(tmp_path, model)
    assert [head_key.tenant for head_key in heads.held] == ["../a b"]
    heads.forget("../a b")
    assert not heads.loaded
    assert not list(tmp_path.rglob("*.safetensors"))
