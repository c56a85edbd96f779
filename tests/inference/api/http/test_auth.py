import os
import signal
import stat
from contextlib import suppress

import httpx2
import pytest
import trio
from starlette.datastructures import Headers
from structlog.testing import capture_logs

from gnusnode.base.errors import SettingError
from gnusnode.base.tenants import TenantSettings
from gnusnode.inference.api.http.auth import Authenticator, ConnectionOrigin
from gnusnode.inference.api.http.errors import Unauthorized
from gnusnode.inference.api.metrics import Metrics
from gnusnode.inference.api.settings import ApiSettings
from tests.support.daemons import eventually
from tests.support.http_clients import CHAT, HELLO, metric, user


@pytest.fixture(scope="module")
def port(guarded):
    with httpx2.Client(base_url=guarded.url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def keyed(tmp_path):
    (tmp_path / "keys").write_text("acme-key\n")
    return {"acme": TenantSettings(api_key_file=tmp_path / "keys")}


def ask(http, key=None, tenant=None, **fields):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return http.post(CHAT, json=HELLO | {"gnus": {"tenant": tenant}} | fields, headers=headers)


def test_the_socket_is_its_owners_alone(daemon):
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o600


def test_tenants_share_neither_cached_prompts_nor_families(guarded):
    messages = user("The code of the safe is one, nine, eight, four. Repeat it.")
    keys = "acme-key", "acme-key", "bolt-key", None
    bodies = [ask(guarded.http, key, messages=messages).json() for key in keys]
    cached = [body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in bodies]
    assert [count > 10 for count in cached] == [False, True, False, False]
    assert len({body["gnus"]["family"] for body in bodies}) == 3


@pytest.mark.parametrize(
    ("key", "tenant", "status"),
    [
        ("acme-key", "acme", 200),
        ("acme-key", "bolt", 403),
        ("acme-key", "default", 403),
        ("acme-kye", None, 401),
        ("none", "default", 200),
        (None, "lab", 200),
        (None, "acme", 403),
        (None, "nobody", 403),
    ],
)
def test_a_caller_acts_only_for_its_own_tenants(guarded, key, tenant, status):
    assert ask(guarded.http, key, tenant, max_tokens=1).status_code == status


def test_the_status_shows_a_caller_only_its_own_tenants(guarded, port):
    def seen(client, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        status = client.get("/gnus/v1/status", headers=headers).json()
        families = {each["family"] for each in status["traffic"]["families"]}
        return set(status["vtg"]["by_tenant"]), families, status["traffic"]["answers"]

    before = seen(port, "acme-key")
    family = ask(port, "bolt-key", max_tokens=1).json()["gnus"]["family"]
    assert seen(port, "acme-key") == seen(guarded.http, "acme-key") == before
    assert before[0] == {"acme"} and family not in before[1]
    assert seen(port)[0] == {"default", "lab"}
    assert family in seen(port, "bolt-key")[1] & seen(guarded.http)[1]
    assert seen(guarded.http)[0] == {"default", "lab", "acme", "bolt"}


def test_a_node_with_no_keys_takes_whatever_key_a_client_insists_on(daemon):
    assert ask(daemon.http, "sk-anything").status_code == 200


def test_the_port_serves_clients_and_its_own_page(port):
    assert ask(port, max_tokens=1).status_code == 200
    own = {"Origin": str(port.base_url).rstrip("/"), "Sec-Fetch-Site": "same-origin"}
    assert port.get("/gnus/v1/status", headers=own).status_code == 200
    assert "default-src 'none'" in port.get("/").headers["content-security-policy"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
    ],
)
def test_a_page_from_another_origin_has_no_way_in(port, headers):
    response = port.post(CHAT, json=HELLO, headers=headers)
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers


def test_operator_commands_work_on_the_socket_only(guarded, port):
    assert guarded.http.post("/gnus/v1/vtg/stats").status_code == 200
    assert port.post("/gnus/v1/vtg/stats").status_code == 403


def test_only_listed_aliases_name_the_model(guarded):
    assert ask(guarded.http, model="llama3.2:1b").json()["model"] == "smollm2-135m"
    refused = ask(guarded.http, model="gpt-4o")
    assert (refused.status_code, refused.json()["error"]["code"]) == (404, "model_not_found")
    listed = [model["id"] for model in guarded.http.get("/v1/models").json()["data"]]
    assert listed == ["smollm2-135m", "gpt-4o-mini"]


def test_output_is_capped_where_the_request_sets_no_limit(guarded):
    body = guarded.chat("Write a long story.", max_tokens=None)
    assert (body["usage"]["completion_tokens"], body["choices"][0]["finish_reason"]) == (
        5,
        "length",
    )


def test_metrics_are_also_written_to_a_file(guarded):
    guarded.chat("Hello", max_tokens=1)
    path = guarded.home / "gnusnode.prom"
    assert eventually(lambda: metric(path.read_text(), "requests_total", route="chat"))


def test_a_metrics_file_that_cannot_be_written_is_a_fault_until_it_can(guarded):
    def is_faulty():
        return "api.metrics_file" in " ".join(guarded.status()["faults"])

    def block():
        path.unlink(missing_ok=True)
        with suppress(FileExistsError):  # The daemon has just written it again.
            path.mkdir()
        return path.is_dir()

    path = guarded.home / "gnusnode.prom"
    assert eventually(block) and eventually(is_faulty)
    path.rmdir()
    assert eventually(lambda: not is_faulty())


async def test_the_metrics_file_is_readable_under_a_services_umask(tmp_path):
    usual = os.umask(0o077)
    try:
        await Metrics(dict).write(tmp_path / "node.prom")
    finally:
        os.umask(usual)
    assert {f.name: f.stat().st_mode & 0o777 for f in tmp_path.iterdir()} == {"node.prom": 0o644}


async def test_a_link_or_a_pipe_at_the_metrics_path_stays_what_it_is(tmp_path):
    link, pipe = tmp_path / "link.prom", tmp_path / "pipe.prom"
    link.symlink_to("real.prom")
    await Metrics(dict).write(link)
    assert link.is_symlink() and "gnusnode_build" in (tmp_path / "real.prom").read_text()
    os.mkfifo(pipe)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(Metrics(dict).write, pipe)
        assert "gnusnode_build" in await trio.Path(pipe).read_text()
    assert pipe.is_fifo()


def test_an_address_beyond_loopback_needs_a_key(keyed):
    settings = ApiSettings(host="192.0.2.1", port=8080)
    with pytest.raises(SettingError, match="api_key_file"):
        Authenticator(settings, {})
    access, origin = Authenticator(settings, keyed), ConnectionOrigin("network")
    with pytest.raises(Unauthorized):
        access.admit(origin, Headers({"host": "node"}), public=False)
    caller = access.admit(origin, Headers({"authorization": "bearer acme-key"}), public=False)
    assert caller.tenant(None) == "acme"


def test_a_node_can_choose_or_refuse_the_tenant_of_keyless_requests(keyed):
    def keyless(**settings):
        return Authenticator(ApiSettings(**settings), keyed).admit(
            ConnectionOrigin("socket"), Headers(), public=False
        )

    assert keyless(tenant="acme").tenant(None) == "acme"
    with pytest.raises(Unauthorized):
        keyless(require_key=True).tenant(None)
    with pytest.raises(SettingError, match="acme"):
        keyless(tenant="amce")


def test_an_empty_key_file_is_refused(keyed):
    keyed["acme"].api_key_file.write_text("# none yet\n")
    with pytest.raises(SettingError, match="must hold API keys"):
        Authenticator(ApiSettings(), keyed)


@pytest.mark.parametrize("line", ["sk#1  # till 1", "\tsk#1\t// till 1\r", "\ufeffsk#1 ; till 1"])
def test_a_comment_is_no_part_of_a_key(keyed, line):
    keyed["acme"].api_key_file.write_text(f"{line}\n\n# spare\n")
    headers, origin = Headers({"authorization": "Bearer sk#1"}), ConnectionOrigin("network")
    assert Authenticator(ApiSettings(), keyed).admit(origin, headers, public=False).tenants == (
        "acme",
    )


@pytest.mark.parametrize("line", ["sk-one till 1", '"sk-one"', "sk-one,sk-two", "//sk-one=="])
def test_a_whole_line_is_one_key_with_a_warning_if_it_looks_like_more(keyed, line):
    keyed["acme"].api_key_file.write_text(f"# tills\n{line}\n")
    with capture_logs() as logs:
        authenticator = Authenticator(ApiSettings(), keyed)
    headers, origin = Headers({"authorization": f"Bearer {line}"}), ConnectionOrigin("network")
    assert authenticator.admit(origin, headers, public=False).tenants == ("acme",)
    assert [each["line"] for each in logs] == ([] if line.startswith("//") else [2])
    assert "sk-one" not in str(logs)


@pytest.mark.parametrize("line", ["none", "sk-one\u200b"])
def test_a_line_that_cannot_be_a_key_is_named(keyed, line):
    keyed["acme"].api_key_file.write_text(f"# tills\n{line}\n")
    with pytest.raises(SettingError, match="line 2") as refused:
        Authenticator(ApiSettings(), keyed)
    assert "sk-one" not in str(refused.value)


def test_only_the_operator_sees_the_cause_of_a_fault(guarded):
    def seen(key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        paths = "/gnus/v1/status", "/gnus/v1/fleet"
        return [guarded.http.get(path, headers=headers).text for path in paths]

    sound = (config := guarded.home / "config.toml").read_text()
    config.write_text(f"{sound}\n[tenants.hidden]\nkey = 1\n")
    guarded.process.send_signal(signal.SIGHUP)
    try:
        eventually(lambda: all("tenants.hidden" in text for text in seen()))
        for text in seen("acme-key"):
            assert "A reload was refused." in text and "hidden" not in text
    finally:
        config.write_text(sound)
