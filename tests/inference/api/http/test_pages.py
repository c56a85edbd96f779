"""`api.allowed_origins`, by its headers. `tests.system.pages` asks a real browser."""

import httpx2
import pytest
from starlette.datastructures import Headers

from gnusnode.base.errors import SettingError
from gnusnode.inference.api.http.auth import AllowedOrigins
from tests.support.apis import APIS, Ask
from tests.support.http_clients import CHAT, user

ORIGIN = "http://till.shop.test"
ALLOWS = "access-control-allow-origin"


@pytest.fixture(scope="module")
def page(kiosk):
    headers = {"Origin": ORIGIN, "Sec-Fetch-Site": "cross-site"}
    with httpx2.Client(base_url=kiosk.url, headers=headers, trust_env=False, timeout=60) as client:
        yield client


@pytest.mark.parametrize("api", APIS)
def test_a_listed_page_passes_its_preflight_and_reads_answers_and_errors(page, api):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    preflight = page.options(api, headers=asked)
    assert preflight.headers["access-control-allow-headers"] == "x-any"
    answer = page.post(api, json=Ask(user("Hi"), max_tokens=1, stream=True).body(api))
    for response, status in (preflight, 200), (answer, 200), (page.post(api, content="{"), 400):
        assert (response.status_code, response.headers[ALLOWS]) == (status, ORIGIN)


@pytest.mark.parametrize(
    ("method", "path", "headers"),
    [
        ("POST", "/gnus/v1/vtg/stats", {}),
        ("OPTIONS", "/gnus/v1/vtg/stats", {"Access-Control-Request-Method": "POST"}),
        ("GET", "/gnus/v1/status", {}),
        ("GET", "/metrics", {}),
        ("POST", CHAT, {"Origin": "http://till.shop.test.example"}),
    ],
)
def test_all_else_stays_closed_to_pages(page, method, path, headers):
    response = page.request(method, path, headers=headers)
    assert response.status_code == 403 and ALLOWS not in response.headers


def test_a_page_that_a_proxy_brings_to_the_socket_is_no_operator(kiosk):
    assert kiosk.http.post("/gnus/v1/vtg/stats", headers={"Origin": ORIGIN}).status_code == 403


@pytest.mark.parametrize(
    ("listed", "origin", "admitted"),
    [
        (" HTTP://Kiosk.Local:80/", "http://kiosk.local", True),
        ("http://kiosk.local", "https://kiosk.local", False),
        ("http://kiosk.local", "http://kiosk.local:8080", False),
        ("http://kiosk.local", "http://kioskxlocal", False),
        ("http://localhost:*", "http://localhost:5173", True),
        ("http://[::1]:3000", "http://[::1]:3000", True),
        ("https://*.shop.test", "https://a.b.shop.test", False),
        ("null", "null", True),
        ("*", "app://kiosk", True),
    ],
)
def test_an_origin_is_matched_as_a_browser_writes_it(listed, origin, admitted):
    assert AllowedOrigins([listed]).admit(CHAT, Headers({"origin": origin})) is admitted


@pytest.mark.parametrize("listed", ["localhost:3000", "http://kiosk.local/app", ""])
def test_what_is_no_origin_is_refused_with_an_example(listed):
    with pytest.raises(SettingError, match="such as http://localhost:3000"):
        AllowedOrigins([listed])


@pytest.mark.parametrize(
    ("host", "status"),
    [("Host.Docker.Internal:11434", 200), ("host.docker.internal.example", 403)],
)
def test_a_listed_host_may_name_the_loopback_port(kiosk, host, status):
    response = httpx2.get(f"{kiosk.url}/api/tags", headers={"Host": host}, trust_env=False)
    assert response.status_code == status
    assert ("api.allowed_hosts" in response.text) == (status == 403)
