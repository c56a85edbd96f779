import shutil

import numpy as np
import pytest
from structlog.testing import capture_logs

from gnusnode.base.errors import ModelError, SettingError
from gnusnode.inference.model import loading
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.files.copies import unchanging
from gnusnode.inference.model.forward import Row
from gnusnode.inference.model.messages import Message
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.checkpoints import TOKENS, write_checkpoint
from tests.support.engines import prompt_of


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("GNUSNODE_CACHE", str(tmp_path / "cache"))
    usual = {"name": str(write_checkpoint(tmp_path / "tiny")), "threads": 1, "context": 256}
    models = []

    def load(**settings):
        models.append(loading.load_model(ModelSettings(**usual | settings)))
        return models[-1]

    yield load
    for model in models:
        model.runtime.close()


def prompt(model):
    return [TOKENS[token] for token in prompt_of(model.template, [Message("user", "ab")])]


def test_a_gguf_file_runs_with_its_own_template_and_first_token(load, tmp_path):
    (tmp_path / "mine.gguf").write_bytes(load().path.read_bytes())
    model = load(name=str(tmp_path / "mine.gguf"))
    assert prompt(model) == ["<|endoftext|>", "<|im_start|>", "ab", "<|im_end|>"]
    assert model.name == "mine"
    assert model.fingerprint == load().fingerprint != load(name=f"{tmp_path}/tiny:q8_0").fingerprint


def test_the_operator_overrides_the_template_and_adds_stop_tokens(load, tmp_path):
    (file := tmp_path / "own.jinja").write_text("{{ bos_token }}{{ messages[0].content }}!")
    model = load(template_file=file, stop_tokens=("!",))
    assert prompt(model) == ["<|endoftext|>", "ab", "!"]
    assert {TOKENS.index("!"), TOKENS.index("<|im_end|>")} <= model.stop_tokens


def test_wrong_overrides_are_named(load, tmp_path):
    with pytest.raises(SettingError, match="'xyz' is 3 tokens"):
        load(stop_tokens=("xyz",))
    with pytest.raises(SettingError, match=r"absent\.jinja"):
        load(template_file=tmp_path / "absent.jinja")


def test_a_budget_that_the_operator_set_is_enforced(model_file):
    with pytest.raises(ModelError, match=r"108 MB, and model\.budget_mb is 107"):
        loading.load_model(ModelSettings(name=str(model_file), budget_mb=107))


def test_without_a_budget_a_large_model_runs_with_a_warning(load, monkeypatch):
    monkeypatch.setattr(loading, "ENVELOPE_MB", 0)
    with capture_logs() as logs:
        load()
        load(budget_mb=1)
    assert sum("large model" in entry["event"] for entry in logs) == 1


@pytest.mark.parametrize("length", [4, 2000, -1000])
def test_a_file_that_was_cut_short_is_refused(load, tmp_path, length):
    whole = cache.resolve(str(tmp_path / "tiny")).read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[:length])
    with pytest.raises(ModelError, match=f"{tmp_path}/cut.gguf"):
        load(name=str(tmp_path / "cut.gguf"))


def logits(model):
    model.runtime.truncate(0, 0)
    return model.runtime.run([Row(40, 0, (0,), True), Row(77, 1, (0,), True)]).logits.copy()


@pytest.fixture
def mine(load, tmp_path):
    """A file of the operator's, and another model to put in its place."""
    shutil.copy(cache.resolve(str(tmp_path / "tiny")), tmp_path / "mine.gguf")
    return tmp_path / "mine.gguf", cache.resolve(f"{tmp_path}/tiny:q8_0")


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_overwriting_a_named_file_leaves_the_loaded_model_as_it_was(load, mine, kernels):
    file, other = mine
    old = load(name=str(file), kernels=kernels)
    before = logits(old)
    file.write_bytes(b"")  # as in the middle of `cp`
    assert np.array_equal(logits(old), before)
    shutil.copyfile(other, file)
    new = load(name=str(file), kernels=kernels)
    assert not np.array_equal(logits(new), before)
    assert np.array_equal(logits(old), before)
    assert cache.fingerprint(old.path) == old.fingerprint != new.fingerprint


def test_a_copy_is_made_once_and_goes_when_nobody_holds_it(mine):
    file, other = mine
    with unchanging(file, cache.fingerprint(file)) as first:
        inode = first.stat().st_ino
    with unchanging(file, cache.fingerprint(file)) as again:
        assert again.stat().st_ino == inode != file.stat().st_ino
    shutil.copyfile(other, file)
    with unchanging(file, cache.fingerprint(file)) as second:
        assert second.exists()
    assert not first.exists()


def test_a_file_that_changes_while_it_is_copied_is_refused(mine):
    file, other = mine
    with (
        pytest.raises(ModelError, match="changed while"),
        unchanging(file, cache.fingerprint(other)),
    ):
        pass


def test_with_no_place_for_a_copy_the_file_runs_where_it_lies(load, mine):
    (cache.cache_folder() / "copies").write_text("not a folder")
    with capture_logs() as logs:
        assert load(name=str(mine[0])).path == mine[0]
    assert any("cannot copy" in entry["event"] for entry in logs)
