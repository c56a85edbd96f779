import datetime
import os
import select
import socket
import ssl
import subprocess
import sys
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import pytest
import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gnusnode.teaching.examples.client import ChatClient, ServerAsker, ServerError
from tests.support.examples import chat, example, local_server, saying, scripted_server

HOST = "teacher.test"


def asked(url, *cases, key=None, model=None):
    with closing(ChatClient(url, key)) as client:
        ask = ServerAsker(client, model)
        return [trio.run(ask, case) for case in cases or [example("Hi")]]


@pytest.mark.parametrize("models", [None, lambda: 404], ids=["listed", "unlisted"])
@pytest.mark.parametrize(
    ("base", "given"),
    [
        ("/v1", ""),
        ("/v1", "/v1/"),
        ("/v1", "/v1/chat/completions"),
        ("/llm/v1", "/llm"),
        ("/api/paas/v4", "/api/paas/v4"),
        ("/v1/openai", "/v1/openai"),
        ("/v1beta/openai", "/v1beta/openai/chat/completions"),
        ("/inference", "/inference"),
        ("", ""),
    ],
)
def test_the_api_is_found_where_the_url_says(base, given, models):
    with scripted_server(saying, base=base, models=models) as (url, _):
        [reply] = asked(url.removesuffix(base) + given, model="big")
    assert reply.text == "Hi"


def test_a_urls_query_is_kept():
    with scripted_server(saying) as (url, received):
        asked(f"{url}?api-version=1")
    assert received[0][1]["Path"] == "/v1/chat/completions?api-version=1"


@pytest.mark.parametrize("listings", [[[{"id": "only"}]], [["only"]], [529, 429, 429, ["only"]]])
def test_models_may_be_a_bare_array_from_a_busy_server(listings):
    with scripted_server(saying, models=iter(listings).__next__) as (url, received):
        asked(url)
    assert received[0][0]["model"] == "only"


def test_sampling_fields_that_the_server_refuses_are_sent_only_once():
    def refuse(body):
        if "max_tokens" in body:
            return {"message": "Unsupported: 'max_tokens'. Use 'max_completion_tokens' instead."}
        return "temperature" in body and {"message": "Unsupported value.", "param": "temperature"}

    case = example("Hi", max_tokens=9, temperature=0, seed=1)
    with scripted_server(saying, refuse=refuse) as (url, received):
        assert [reply.text for reply in asked(url, case, case)] == ["Hi", "Hi"]
    accepted = chat("Hi", model="big", max_completion_tokens=9, seed=1)
    assert [body for body, _ in received[2:]] == [accepted, accepted]


@pytest.mark.parametrize("message", ["max_tokens exceeds the context", "No max_tokens, nor this"])
def test_a_request_that_is_refused_anyway_changes_no_other(message):
    def refuse(body):
        return body["messages"][0]["content"] == "long" and {"message": message}

    with scripted_server(saying, refuse=refuse) as (url, received):
        long, _ = asked(url, example("long", max_tokens=9), example("Hi", max_tokens=9))
    assert long.refusal == f"400 {message}"
    assert received[-1][0]["max_tokens"] == 9


@pytest.mark.parametrize("key", ["mine\n", None])
def test_a_server_gets_its_own_key_and_nothing_that_is_meant_for_openai(monkeypatch, key):
    for name in "API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID":
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret\nAuthorization: secret")
    with scripted_server(saying) as (url, received), scripted_server(saying) as (other, strays):
        monkeypatch.setenv("OPENAI_BASE_URL", other)
        asked(url, key=key)
    [(_, headers)] = received
    assert headers["Authorization"] == (key and "Bearer mine")
    assert "secret" not in str(headers)
    assert not strays


def test_a_key_that_no_header_can_hold_is_not_quoted(tmp_path):
    with pytest.raises(ServerError, match="The key") as raised:
        ChatClient(str(tmp_path / "absent.sock"), "secret\nmore")
    assert "secret" not in str(raised.value)


def test_a_redirect_is_named_and_not_followed():
    class Moved(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(307)
            self.send_header("Location", f"{other}/models")
            self.end_headers()

    with (
        scripted_server(saying) as (other, _),
        local_server(Moved) as port,
        pytest.raises(ServerError, match=f"moved to {other}"),
    ):
        asked(f"http://127.0.0.1:{port}", key="mine")


@pytest.fixture
def proxy(monkeypatch):
    """The heads of the requests that the environment's proxy got. `HOST` is this machine."""
    heads = []

    class Proxy(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            heads.append(f"{self.requestline}\n{self.headers}")
            port = urlsplit(f"//{self.path}").port
            with socket.create_connection(("127.0.0.1", port)) as server:
                self.send_response(200)
                self.end_headers()
                other = {server: self.connection, self.connection: server}
                while True:
                    ready = select.select(list(other), [], [])[0][0]
                    if not (data := ready.recv(65536)):
                        return
                    other[ready].sendall(data)

        def do_GET(self):
            heads.append(self.requestline)
            self.send_error(403)

    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with local_server(Proxy) as port:
        for name in "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY":
            monkeypatch.setenv(name, f"http://127.0.0.1:{port}")
        yield heads


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, with a certificate for `HOST` that clients trust."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={HOST}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(HOST)]), False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path = tmp_path / "server.pem"
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


def test_a_distant_server_is_reached_through_the_proxy_unless_excepted(proxy, tls, monkeypatch):
    with scripted_server(saying, tls=tls) as (url, _):
        url = url.replace("127.0.0.1", HOST)
        assert asked(url, key="mine")[0].text == "Hi"
        assert proxy[0].startswith(f"CONNECT {HOST}:")
        assert "mine" not in "".join(proxy)
        proxy.clear()
        monkeypatch.setenv("NO_PROXY", HOST)
        assert asked(url)[0].text == "Hi"
    assert not proxy


def test_this_machine_is_never_reached_through_a_proxy(daemon, proxy):
    with scripted_server(saying) as (url, _):
        for host in "127.0.0.1", "localhost":
            assert asked(url.replace("127.0.0.1", host))[0].text == "Hi"
    assert asked(str(daemon.socket), example("Hi", max_tokens=2, temperature=0))[0].tokens == 2
    assert not proxy


def test_a_stream_from_a_real_node_reads_as_its_whole_answer(daemon):
    request = chat("Name a river.", max_tokens=6, temperature=0, gnus={"learn": False})
    with closing(ChatClient(str(daemon.socket))) as client:
        whole, streamed = client.ask(request), client.ask_streamed(request)
    assert (streamed.text, streamed.tokens) == (whole.text, whole.tokens)
    assert whole.ms > whole.decode_ms > 0


def test_the_sdk_is_loaded_neither_by_the_commands_nor_by_the_daemon():
    code = "import sys, gnusnode.cli.app, gnusnode.node.node; sys.exit('openai' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("bad", [{"error": {"message": "busy"}}, {"choices": []}, ["<html>"]])
def test_a_200_with_no_answer_is_retried(bad):
    replies = iter([bad, bad, saying("Hi"), *[bad] * 6])
    with scripted_server(lambda _: next(replies)) as (url, received):
        mended, failed = asked(url, example("Hi"), example("Hi"))
    assert mended.text == "Hi" and failed.outage and len(received) == 9
