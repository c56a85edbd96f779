from operator import attrgetter
from pathlib import Path

import pytest

from gnusnode.base.errors import SettingError
from gnusnode.base.home import Home
from gnusnode.base.tenants import read_key
from gnusnode.node.config import Config, load_config, read_sources
from scripts import reference

CLEAN = '[model]\nthreads = 3\n\n[swarm]\nkey_file = "keys/swarm.key"\nlisten = ["a", "b"]\n'


@pytest.fixture
def load(tmp_path):
    def load(text="", *overrides):
        (tmp_path / "config.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(Home(tmp_path), overrides)

    return load


def test_a_home_with_no_file_has_the_defaults(tmp_path):
    assert load_config(Home(tmp_path / "none")) == Config()


def test_flags_beat_variables_which_beat_the_file(load, monkeypatch):
    assert load(CLEAN).model.threads == 3
    monkeypatch.setenv("GNUSNODE_MODEL_THREADS", "4")
    assert load(CLEAN).model.threads == 4
    assert load(CLEAN, "model.threads=5").model.threads == 5
    assert load(CLEAN, "model.threads=").model.threads is None


def test_a_relative_path_starts_at_the_file_that_names_it(load, tmp_path):
    assert load(CLEAN).swarm.key_file == tmp_path / "keys/swarm.key"
    assert load("", "swarm.key_file=k").swarm.key_file == Path.cwd() / "k"


@pytest.mark.parametrize("text", ["a,b", " a , b ", '["a", "b"]'])
def test_a_list_can_be_given_as_a_flag(load, text):
    assert load("", f"swarm.listen={text}").swarm.listen == ("a", "b")


def test_tables_take_names_that_the_operator_chooses(load, monkeypatch):
    monkeypatch.setenv("GNUSNODE_TENANTS__SHOP__PUBLIC", "true")
    config = load('[tenants.acme]\n[verify.dry_runs]\n"mail.send" = ["check", " -n"]\n')
    assert {name: one.public for name, one in config.tenants.items()} == {"acme": 0, "shop": 1}
    assert config.verify.dry_runs == {"mail.send": ("check", " -n")}


@pytest.mark.parametrize(
    "saved", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "  \n\n  ")]
)
def test_a_file_reads_the_same_however_it_was_saved(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize("saved", ["\ufeff{}\n", "{}\r\n", "\n  {} \n\n"])
def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "swarm.key").write_bytes(saved.format("aB" * 32).encode())
    assert read_key(path) == b"\xab" * 32


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[model]\nthraeds = 2", "no setting model.thraeds. Did you mean model.threads"),
        ("[modle]\nthreads = 2", "Did you mean model.threads"),
        ("[model]\nthreads = 0", "model.threads is 0, but must be at least 1"),
        ("[model]\nthreads = 1.5", "whole number"),
        ("[model]\nthreads = true", "whole number"),
        ("[model]\ntemperature = nan", "must be a number"),
        ("[model]\nkernels = 'stok'", "the nearest is stock"),
        ("[vtg]\ndaily_write_mb = inf", "must be a number"),
        ("[vtg]\nbudget_mb = 1001", "must be at most 1000"),
        ("[verify]\nroles = ['code', 'formater']", "the nearest is formatter"),
        ("[swarm]\nkey_file = 3", "text in quotes"),
        ("[model]\nname = 3", "text in quotes"),
        ('[swarm]\nkey_file = "a\\u0000"', "null character"),
        ("[swarm]\nkey_file = '~nobody-here/k'", "unknown user"),
        ("[swarm]\nlisten = 3", "must be a list"),
        ("safe_mode = 'maybe'", "true or false"),
        ("[model", "not valid TOML"),
        ("format = 2", "has format 2"),
        ("threads = 2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, text, cause):
    with pytest.raises(SettingError, match=f"config.toml.*{cause}"):
        load(text)


def test_a_reload_keeps_an_open_port_in_its_settings_so_that_it_still_needs_keys(tmp_path):
    (tmp_path / "config.toml").write_text("api = {host = '0.0.0.0', port = 80}")
    started = read_sources(Home(tmp_path))
    (tmp_path / "config.toml").write_text("")
    reloaded = started.read_again(()).read_again(())
    assert reloaded.config == started.config
    assert reloaded.after_restart == {"api.host": "127.0.0.1", "api.port": None}


def test_a_home_whose_path_is_not_utf8_has_settings_like_any_other(tmp_path):
    (home := tmp_path / "caf\udce9").mkdir()
    (home / "mine.gguf").touch()
    (home / "config.toml").write_text("model = {name = 'mine.gguf', template_file = 't'}")
    model = load_config(Home(home)).model
    assert (model.name, model.template_file) == (str(home / "mine.gguf"), home / "t")


def test_a_flag_with_no_value_is_explained(load):
    with pytest.raises(SettingError, match="KEY=VALUE"):
        load("", "model.threads")


def test_the_reference_and_the_example_are_up_to_date():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "run: python -m scripts.reference"


def test_the_example_with_its_defaults_uncommented_changes_nothing(load):
    lines = (
        reference.example().replace("\n#", "\n##").replace("\n## ", "\n# ").replace("\n##", "\n")
    )
    assert "\ncontext = 4096" in lines
    assert load(lines) == Config()


@pytest.mark.parametrize("key", ["model.name", "verify.judge"])
def test_a_relative_model_in_the_file_starts_at_the_home_unless_it_is_not_there(tmp_path, key):
    def resolved(name):
        (tmp_path / "config.toml").write_text(f"{key} = '{name}'")
        return attrgetter(key)(load_config(Home(tmp_path)))

    (tmp_path / "mine.gguf").touch()
    (tmp_path / "tuned").mkdir()
    (tmp_path / "smollm2-135m").mkdir()
    assert resolved("mine.gguf") == str(tmp_path / "mine.gguf")
    assert resolved("tuned:q8_0") == str(tmp_path / "tuned:q8_0")
    for unchanged in "elsewhere.gguf", "smollm2-135m", "owner/repository", "none":
        assert resolved(unchanged) == unchanged
