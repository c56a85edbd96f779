"""Bodies that ask for much work are refused. `tests.stress.costly_bodies` times many more."""

import pytest

from tests.support.apis import APIS, Ask, tool_turns
from tests.support.costly_bodies import SCHEMAS
from tests.support.http_clients import WEATHER, user

CALL, RESULT = tool_turns("get_weather", {"city": "x" * 10_000}, "")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (Ask([*user("Hi"), CALL, *[RESULT] * 2000], [WEATHER]), "context holds"),
        (Ask(user([{}] * 450_000)), "JSON values"),
        (Ask(user("Hi"), schema=SCHEMAS["constants"](10_000)), "characters"),
    ],
    ids=["results", "parts", "constants"],
)
def test_a_body_that_would_take_long_is_refused(daemon, api, ask, cause):
    response = daemon.http.post(api, json=ask.body(api))
    assert response.status_code == 400 and cause in response.text
