"""Feedback, from a real node's route to a file, and `vtg forget`."""

from gnusnode.teaching.examples.files import read_examples
from tests.support.daemons import gnusnode
from tests.support.examples import chat

SHOP = {"model.name": "none", "tenants.shop.keep_feedback": "true"}


def test_a_correction_survives_a_kill_is_exported_and_is_forgotten(start_daemon, tmp_path):
    node = start_daemon(SHOP)

    def post(text, tenant="shop"):
        line = {"request": chat(text, gnus={"tenant": tenant}), "answer": "yes"}
        return node.http.post("/v1/feedback", json=line).status_code

    def exported(name):
        return gnusnode("feedback", "export", tmp_path / name, "--tenant=shop", "--home", node.home)

    assert (post("forgotten"), post("never kept", "default")) == (200, 403)
    assert "1 correction" in gnusnode("vtg", "forget", "shop", "--home", node.home).stdout
    assert post("kept") == 200
    assert "Corrections: 1." in exported("running").stdout
    assert "exists" in exported("running").stderr
    node.kill()

    exported("stopped")
    [example] = read_examples([tmp_path / "stopped"])
    assert (example.request, example.content) == (chat("kept"), "yes")
    # With no node, and although the home's own configuration does not know the tenant.
    gnusnode("vtg", "forget", "shop", "--home", node.home, check=True)
    assert not list(node.home.rglob("*.jsonl"))
    assert "keeps no feedback" in exported("erased").stderr
