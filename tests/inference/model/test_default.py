import shutil
import tarfile
from pathlib import Path

import pytest
from huggingface_hub import constants

from gnusnode.base.home import Home
from gnusnode.inference.model.default import choose_model, keep_model, kept_model, record_model
from gnusnode.inference.model.files import cache, names
from gnusnode.inference.model.loading import load_in_home
from gnusnode.inference.model.settings import DEFAULT_MODEL, ModelSettings
from tests.inference.model.checkpoints import write_checkpoint
from tests.inference.model.hubs import REPOSITORY

RELEASED_HOME = Path(__file__).parents[2] / "fixtures" / "home-0.1.0.tar.gz"
RELEASED_SHA256 = "5a397e13009bd1b3".ljust(64, "0")  # as far as that home's costs.json has it


@pytest.fixture
def home(tmp_path, hub):
    (tmp_path / "home").mkdir()
    return Home(tmp_path / "home")


@pytest.fixture
def released(home, tmp_path):
    """A home in which release 0.1.0 ran smollm2-135m."""
    with tarfile.open(RELEASED_HOME) as archive:
        archive.extractall(tmp_path, filter="data")
    return home


def chosen(home, usual=None, **settings):
    return choose_model(ModelSettings(**settings), home, usual).name


def put_in_cache(name, sha256="f" * 64):
    key = names.cache_key(names.parse(name))
    entry = cache.CachedModel(cache.cache_folder() / "models" / f"{key}.gguf")
    entry.path.parent.mkdir(parents=True, exist_ok=True)
    entry.path.write_bytes(b"GGUF")
    entry.record.write({"name": name, "sha256": sha256})


def test_a_new_home_takes_the_default_without_asking_the_hub(home, hub):
    assert chosen(home) == DEFAULT_MODEL == "granite-4.0-350m"
    assert not hub.paths


def test_a_name_beats_the_homes_model_which_beats_the_fleets(home):
    assert chosen(home, usual="smollm2-360m:q8_0") == "smollm2-360m:q8_0"
    record_model(home, "smollm2-135m")
    assert chosen(home, usual="smollm2-360m") == "smollm2-135m"
    assert chosen(home, "smollm2-360m", name="none") == "none"


def test_a_fleet_cannot_name_a_path_or_a_repository_that_is_not_cached(home):
    assert chosen(home, usual=__file__) == DEFAULT_MODEL
    assert chosen(home, usual=REPOSITORY) == DEFAULT_MODEL
    put_in_cache(REPOSITORY)
    assert chosen(home, usual=REPOSITORY) == REPOSITORY


def test_a_released_home_keeps_its_model_even_with_an_empty_cache(released):
    assert chosen(released, usual=DEFAULT_MODEL) == "smollm2-135m"


def test_a_released_homes_model_is_found_by_its_fingerprint_or_else_was_the_default(released):
    (released.path / "kernels.json").write_text("damaged")
    assert kept_model(released) == "smollm2-360m"
    put_in_cache(REPOSITORY, RELEASED_SHA256)
    assert kept_model(released) == REPOSITORY


@pytest.mark.parametrize(
    ("cached", "expected"),
    [
        (["smollm2-360m", "smollm2-135m"], "smollm2-360m"),
        (["smollm2-135m", "all-minilm"], "smollm2-135m"),
        (["smollm2-360m", DEFAULT_MODEL], DEFAULT_MODEL),
        (["all-minilm"], DEFAULT_MODEL),
    ],
)
def test_an_offline_device_uses_what_it_has_cached(home, monkeypatch, cached, expected):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in cached:
        put_in_cache(name)
    assert chosen(home) == expected


def test_a_new_home_takes_the_default_only_if_the_hub_has_it(home, hub):
    put_in_cache("smollm2-360m")
    assert chosen(home) == "smollm2-360m"
    hub.repository = names.KNOWN[DEFAULT_MODEL].id
    assert chosen(home) == DEFAULT_MODEL


def test_a_model_whose_folder_is_gone_is_not_kept(home, tmp_path):
    record_model(home, str(folder := write_checkpoint(tmp_path / "mine")))
    assert kept_model(home) == str(folder)
    shutil.rmtree(folder)
    assert kept_model(home) is None


def test_loading_records_a_chosen_model_and_not_a_named_one(home):
    cache.resolve(REPOSITORY)
    load_in_home(home, ModelSettings(name=REPOSITORY, threads=1)).runtime.close()
    assert kept_model(home) is None
    load_in_home(home, ModelSettings(default=REPOSITORY, threads=1)).runtime.close()
    assert kept_model(home) == REPOSITORY


def test_trying_another_model_in_a_released_home_leaves_it_its_own(released):
    load_in_home(released, ModelSettings(name=REPOSITORY, threads=1)).runtime.close()
    assert kept_model(released) == "smollm2-135m"


def test_an_invites_model_is_only_for_a_home_that_has_run_none(home):
    assert chosen(home, "smollm2-360m", default=REPOSITORY) == REPOSITORY
    record_model(home, "smollm2-135m")
    assert chosen(home, default=REPOSITORY) == "smollm2-135m"


def test_a_manifests_model_becomes_the_homes_only_if_it_has_none_of_its_own(home):
    published = home.fleet_files / "hash" / "model.gguf"
    published.parent.mkdir(parents=True)
    published.write_bytes(b"GGUF")
    keep_model(home, str(published))
    assert chosen(home) == str(published)
    put_in_cache("smollm2-135m")
    keep_model(home, "smollm2-135m")
    keep_model(home, str(published))
    assert chosen(home) == "smollm2-135m"
