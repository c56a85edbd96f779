"""Real clients at their defaults. `tests.system.clients` runs these and the heavy ones."""

import pytest

from tests.system.clients.light import LIGHT
from tests.system.clients.tasks import TASKS, environment, perform


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", LIGHT)
def test_a_client_works_with_only_its_address_set(kiosk, monkeypatch, kind, task):
    for name, value in environment(kiosk.url).items():
        monkeypatch.setenv(name, value)
    perform(kind(), task)
