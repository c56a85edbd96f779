"""Fixtures that are real: the 135M model, and daemons that run it."""

from contextlib import ExitStack
from dataclasses import asdict

import pytest

from gnusnode.base import failures
from gnusnode.base.home import VersionedJsonFile
from gnusnode.inference.engine.cost_profiler import cost_key
from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import ModelSettings
from tests.support.daemons import Daemon
from tests.support.engines import COSTS


@pytest.fixture
def failed():
    """Gives the counts of the bugs that this process has outlived, for a test that plants some."""
    return failures.counts


@pytest.fixture(autouse=True)
def no_hidden_failure(request, monkeypatch):
    """Drafting and learning outlive their bugs, which must not let a test pass."""
    monkeypatch.setattr(failures, "_by_part", {})
    yield
    if "failed" not in request.fixturenames:
        assert not [fault for fault in failures.describe() if "in a request" not in fault]


@pytest.fixture(scope="session")
def model():
    """Shared by many tests, so leave its KV cache empty."""
    loaded = load_model(ModelSettings(name="smollm2-135m", threads=1, context=2048))
    yield loaded
    loaded.runtime.close()


@pytest.fixture(scope="session")
def model_file(model):
    return model.path


@pytest.fixture(scope="session")
def new_home(tmp_path_factory, model):
    """Makes homes with a fixed cost curve, so that what is drafted does not hang on timing."""

    def make():
        home = tmp_path_factory.mktemp("home")
        VersionedJsonFile(home / "costs.json", dict).write({"for": cost_key(model)} | asdict(COSTS))
        return home

    return make


@pytest.fixture(scope="session")
def daemon(new_home):
    """One lone daemon for every test that can share it."""
    with Daemon(new_home()) as running:
        yield running


@pytest.fixture
def start_daemon(new_home):
    """`start_daemon({"vtg.flush_s": 1}, "--listen", LOOPBACK)`; stopped when the test ends."""
    with ExitStack() as stack:

        def start(settings=None, *flags, home=None, env=None, wait=True):
            started = Daemon(home or new_home(), settings, *flags, env=env).start(wait=wait)
            stack.callback(started.stop)
            return started

        yield start
