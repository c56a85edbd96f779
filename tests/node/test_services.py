import pytest

from gnusnode.base.errors import GnusError
from gnusnode.base.home import Home
from gnusnode.cli.client import call


@pytest.mark.parametrize("arguments", [{}, {"tenant": ""}, {"tenant": 7}])
def test_a_forget_that_names_no_tenant_erases_nothing(daemon, arguments):
    heads = daemon.home / "heads" / "default"
    heads.mkdir(parents=True, exist_ok=True)
    with pytest.raises(GnusError, match="tenant"):
        call(Home(daemon.home), "vtg/forget", arguments)
    assert heads.exists()
