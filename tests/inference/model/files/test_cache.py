import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from gnusnode.base.errors import ModelError
from gnusnode.cli.commands.model import app
from gnusnode.inference.model.files import cache
from tests.inference.model.hubs import REPOSITORY

GGUF = b"GGUF" + bytes(range(256)) * 1000


def cached_files():
    return sorted(file.suffix for file in (cache.cache_folder() / "models").rglob("*"))


def test_the_small_model_has_the_same_bytes_on_every_device(model_file):
    assert cache.fingerprint(model_file).hex().startswith("5a397e13009bd1b336fe3d6bbbd71757")


def test_finding_a_cached_model_imports_nothing_heavy(model_file):
    heavy = {"numpy", "huggingface_hub", "llama_cpp", "httpx2"}
    program = (
        "import sys; from gnusnode.inference.model.files.cache import resolve; "
        f"print(resolve('smollm2-135m'), {heavy} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        str(model_file),
        "set()",
    ]


def test_a_pull_happens_once_and_keeps_only_the_model(hub, tmp_path):
    stages = {}
    path = cache.resolve(
        REPOSITORY, lambda stage, done, total: stages.update({stage: done / total})
    )
    assert stages["Fetching model.safetensors"] == stages["Converting"] == 1
    assert cached_files() == [".gguf", ".json"]
    hub.paths.clear()
    assert cache.resolve(REPOSITORY) == path
    assert not hub.paths
    assert path.read_bytes() == cache.resolve(str(tmp_path / "tiny")).read_bytes()


def test_two_pulls_at_once_fetch_once(hub):
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(cache.resolve, [REPOSITORY] * 2))) == 1
    assert hub.transfers.count(("model.safetensors", 0)) == 1


def test_a_revision_is_asked_for_and_its_commit_recorded(hub):
    cache.resolve(f"{REPOSITORY}@v2:q8_0")
    assert "/revision/v2" in hub.paths[0]
    assert cache.entries()[0].fact("origin") == f"{REPOSITORY}@{hub.commit}"


@pytest.mark.parametrize(("honours_ranges", "offset"), [(True, 100_000), (False, 0)])
def test_an_interrupted_pull_goes_on_where_it_stopped(hub, honours_ranges, offset):
    hub.files, hub.cut_at, hub.honours_ranges = {"tiny.gguf": GGUF}, 100_000, honours_ranges
    with pytest.raises(ModelError, match="Another pull will go on"):
        cache.resolve(REPOSITORY)
    assert [(e.path.exists(), e.size_bytes) for e in cache.entries()] == [(False, 100_000)]
    hub.cut_at, hub.transfers = None, []
    assert cache.resolve(REPOSITORY).read_bytes() == GGUF
    assert hub.transfers == [("tiny.gguf", offset)]


def test_a_download_that_is_cut_again_and_again_ends_without_a_pause(hub):
    hub.files, hub.cut_every = {"tiny.gguf": GGUF}, 10_000
    assert cache.resolve(REPOSITORY).read_bytes() == GGUF
    assert [offset for _, offset in hub.transfers] == list(range(0, len(GGUF), 10_000))
    assert not hub.pauses


@pytest.mark.parametrize("request_number", range(3), ids=["listing", "size", "transfer"])
@pytest.mark.parametrize(
    ("status", "headers", "pauses"),
    [
        (429, {"Retry-After": "7"}, [7]),
        (429, {"RateLimit": '"resolvers";r=0;t=20'}, [21]),
        (429, {}, []),
        (503, {"Retry-After": "soon"}, []),
    ],
)
def test_a_passing_refusal_is_waited_out(hub, request_number, status, headers, pauses):
    hub.files, hub.refusals = {"tiny.gguf": GGUF}, {request_number: (status, headers)}
    assert cache.resolve(REPOSITORY).read_bytes() == GGUF
    assert hub.pauses == pauses


@pytest.mark.parametrize(("headers", "pauses"), [({}, [1, 2, 4, 8]), ({"Retry-After": "9999"}, [])])
def test_a_hub_that_goes_on_refusing_is_given_up(hub, headers, pauses):
    hub.refusals = dict.fromkeys(range(99), (429, headers))
    with pytest.raises(ModelError, match=r"answers 429.*Try later"):
        cache.resolve(REPOSITORY)
    assert hub.pauses == pauses


def test_a_pull_does_not_resume_across_commits(hub):
    hub.files, hub.cut_at = {"tiny.gguf": GGUF}, 100_000
    with pytest.raises(ModelError):
        cache.resolve(REPOSITORY)
    hub.files, hub.cut_at, hub.commit = {"tiny.gguf": b"GGUF" * 50_000}, None, "b" * 40
    assert cache.resolve(REPOSITORY).read_bytes() == b"GGUF" * 50_000


def test_an_interrupted_conversion_leaves_no_model_and_fetches_nothing_again(hub):
    def interrupt(stage, done, total):
        if stage == "Converting":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.resolve(REPOSITORY, interrupt)
    assert ".gguf" not in cached_files()
    hub.transfers.clear()
    assert cache.resolve(REPOSITORY).exists()
    assert not hub.transfers


def test_a_damaged_download_is_not_kept(hub):
    hub.corrupts = True
    with pytest.raises(ModelError, match="checksum"):
        cache.resolve(REPOSITORY)
    assert not cached_files()


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "t5"}'
    with pytest.raises(ModelError, match="'t5'"):
        cache.resolve(REPOSITORY)
    assert hub.transfers == [("config.json", 0)]
    assert not cached_files()


@pytest.mark.parametrize(
    ("variant", "chosen"),
    [("", "t-Q8_0.gguf"), (":q4_k", "t-Q4_K.gguf"), (":t-Q4_K_M.gguf", "t-Q4_K_M.gguf")],
)
def test_a_gguf_on_the_hub_is_taken_as_it_is(hub, variant, chosen):
    files = "t-Q4_K.gguf", "t-Q4_K_M.gguf", "t-Q8_0.gguf", "mmproj-Q8_0.gguf"
    hub.files = {name: b"GGUF" + name.encode() for name in files}
    assert cache.resolve(REPOSITORY + variant).read_bytes() == b"GGUF" + chosen.encode()


@pytest.mark.parametrize(
    ("files", "name", "cause"),
    [
        (["a.gguf", "b.gguf"], REPOSITORY, "one of a.gguf, b.gguf"),
        (["a-Q8_0-00001-of-00002.gguf"], REPOSITORY, "split"),
        (["README.md"], REPOSITORY, "neither"),
        (["page.gguf"], REPOSITORY, "not a GGUF file"),
        ([], "owner/other", "404 for owner/other"),
        ([], "smollm2", "not a file, a folder, a hub id"),
        ([], "", "not a file, a folder, a hub id"),
        ([], "smollm2-135m:q3", "'q3' is not one of f16"),
        ([], "models/absent.gguf", "no file models/absent.gguf"),
        ([], __file__, "not a GGUF file"),
    ],
)
def test_a_name_that_gives_no_model_is_explained(hub, files, name, cause):
    hub.files = dict.fromkeys(files, b"<html>")
    with pytest.raises(ModelError, match=cause):
        cache.resolve(name)
    assert not cache.entries()


def test_an_unusable_cache_is_named(hub):
    cache.cache_folder().write_text("a file")
    with pytest.raises(ModelError, match=r"Cannot use .*cache"):
        cache.resolve(REPOSITORY)


def test_a_changed_folder_is_converted_again_in_place_of_the_old(hub, tmp_path):
    before = cache.resolve(str(tmp_path / "tiny"))
    (tmp_path / "tiny/chat_template.jinja").write_text("a new template")
    assert b"a new template" in cache.resolve(str(tmp_path / "tiny")).read_bytes()
    assert not before.exists()


def test_a_model_damaged_in_the_cache_is_noticed_and_repaired(hub):
    path = cache.resolve(REPOSITORY)
    sound = cache.fingerprint(path)
    assert sound == hashlib.sha256(path.read_bytes()).digest()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelError, match="gnusnode model pull"):
        cache.fingerprint(path)
    assert cache.resolve_sound(REPOSITORY) == (path, sound)


def test_the_commands_pull_list_and_remove(hub):
    def run(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    path = run("pull", REPOSITORY).strip()
    assert [(m["name"], m["path"]) for m in json.loads(run("list", "--json"))] == [
        (REPOSITORY, path)
    ]
    assert REPOSITORY in run("list")
    assert "Removed" in run("remove", REPOSITORY)
    assert not cached_files()
    assert "No models" in run("list")
    with pytest.raises(ModelError, match="not in the cache"):
        run("remove", REPOSITORY)


def test_remove_never_deletes_a_file_of_the_users(hub, tmp_path):
    (own := tmp_path / "own.gguf").write_bytes(GGUF)
    assert cache.resolve(str(own)) == own
    with pytest.raises(ModelError, match="not in the cache"):
        cache.remove(str(own))
    assert own.exists()
