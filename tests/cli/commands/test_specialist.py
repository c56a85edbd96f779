"""`gnusnode specialist`, against real daemons and on a home with none."""

import json

from gnusnode.inference.model.messages import Message, Omitted
from gnusnode.teaching.specialists.card import family_key
from gnusnode.teaching.specialists.job import TaughtJob
from tests.inference.model.kernels.tiny import write_adapter
from tests.support.apis import APIS, Ask, reply_of
from tests.support.daemons import gnusnode
from tests.support.http_clients import CHAT, metric
from tests.support.specialists import INSTRUCTIONS, random_specialist

ORDER = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": "Describe it."}]


def specialist(home, *arguments):
    return gnusnode("specialist", *arguments, "--home", home, "--set", "model.name=smollm2-135m")


def test_a_running_node_takes_up_exports_and_forgets_specialists(start_daemon, model, tmp_path):
    node = start_daemon()
    bare = node.chat(ORDER, max_tokens=12, gnus={"learn": False})
    taught = random_specialist(tmp_path, model)
    assert "Now serving orders, version 1" in specialist(node.home, "import", taught).stdout
    body = node.chat(ORDER, max_tokens=12, gnus={"learn": False})
    assert body["gnus"]["specialist"]["name"] == "orders" and body["choices"] != bare["choices"]
    assert "orders" in [each["id"] for each in node.http.get("/v1/models").json()["data"]]

    specialist(node.home, "export", "orders", tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == taught.read_bytes()

    plain = write_adapter(tmp_path / "made-elsewhere.gguf", model.path, rank=2, only="attn_v")
    assert "`model` is made-elsewhere" in specialist(node.home, "import", plain).stdout
    named = node.chat("Hello", model="made-elsewhere", max_tokens=1)["gnus"]
    assert named["specialist"]["name"] == "made-elsewhere" and "confidence" not in named

    refused = specialist(node.home, "import", random_specialist(tmp_path, model, "old", model="0"))
    assert refused.returncode == 1 and "old-1.gguf" in refused.stderr
    assert "another model" in refused.stderr
    assert [each["name"] for each in node.status()["specialists"]] == ["made-elsewhere", "orders"]

    node.http.post("/gnus/v1/vtg/forget", json={"tenant": "default"}).raise_for_status()
    assert node.chat(ORDER, max_tokens=12)["choices"] == bare["choices"]
    assert not list(node.home.glob("specialists/*/*"))


def test_a_new_specialist_drafts_the_structure_of_its_examples(start_daemon, model, tmp_path):
    node, graph_only = start_daemon(), {"learn": False, "drafters": ["vtg_lookup"]}
    specialist(node.home, "import", random_specialist(tmp_path, model))
    cold = node.chat(ORDER, max_tokens=12, gnus=graph_only | {"explain": True})
    run = tuple(token["id"] for token in cold["choices"][0]["tokens"])
    specialist(node.home, "import", random_specialist(tmp_path, model, drafts=(run,) * 8))
    warm = node.chat(ORDER, max_tokens=12, gnus=graph_only)
    assert cold["gnus"]["accepted"] == 0 and warm["gnus"]["accepted"] >= 6
    assert node.chat(ORDER, gnus=graph_only | {"specialist": False})["gnus"]["drafted"] == 0


def test_a_client_sends_only_a_name_and_its_text_on_every_api(start_daemon, model, tmp_path):
    node, schema = start_daemon(), {"enum": ["a rye loaf, sliced thin", "a roll"]}
    family = family_key([Message("system", INSTRUCTIONS)], (), schema)
    card = {"job": TaughtJob(INSTRUCTIONS, schema), "omitted": Omitted(INSTRUCTIONS)}
    taught = random_specialist(tmp_path, model, families=(family,), **card)
    specialist(node.home, "import", taught)

    def reply(api, messages, **fields):
        return reply_of(api, node.http.post(api, json=Ask(messages, **fields).body(api)))

    whole = reply(CHAT, ORDER, schema=schema)
    assert json.loads(whole.text) in schema["enum"]
    for api, name in zip(APIS, ("orders:latest", "Orders", "orders"), strict=True):
        short = reply(api, ORDER[1:], model=name)
        assert (short.text, short.tokens) == (whole.text, whole.tokens)
    raw = node.http.post("/v1/completions", json={"model": "orders", "prompt": "Describe it."})
    asked = gnusnode("ask", "--specialist", "orders", "Describe it.", "--home", node.home)
    assert raw.json()["choices"][0]["text"] == asked.stdout.strip() == whole.text
    assert reply(CHAT, ORDER[1:], model="orders", schema={"const": 7}).text == "7"

    edited = [{"role": "system", "content": INSTRUCTIONS + "\n"}, ORDER[1]]
    other = [{"role": "system", "content": INSTRUCTIONS.replace("always", "never")}, ORDER[1]]
    assert reply(CHAT, edited, schema=schema).text == whole.text
    assert "specialist" not in reply(CHAT, other, schema=schema).gnus
    [status], metrics = node.status()["specialists"], node.http.get("/metrics").text
    for match, count in {"named": 6, "exact": 1, "near": 1, "missed": 1}.items():
        assert status[match] == metric(metrics, "specialist_requests_total", match=match) == count
    assert specialist(node.home, "list").stdout.split()[-4:] == ["6", "1", "1", "1"]

    assert "not take them over" in specialist(node.home, "import", taught, "--name", "twin").stdout
    assert reply(CHAT, ORDER, schema=schema).gnus["specialist"]["name"] == "orders"


def test_an_adapter_in_a_form_that_is_not_read_is_refused_with_the_cause(daemon, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"lora_parameters": {"rank": 8}}')
    (tmp_path / "adapters.safetensors").write_bytes(bytes(16))
    for source, cause in (tmp_path, "mlx-lm"), (tmp_path / "adapters.safetensors", "the folder"):
        refused = specialist(daemon.home, "import", source)
        assert refused.returncode == 1 and cause in refused.stderr


def test_a_home_with_no_daemon_takes_a_specialist(new_home, model, tmp_path):
    home = new_home()
    done = specialist(home, "import", random_specialist(tmp_path, model), "--name", "renamed")
    assert done.returncode == 0, done.stderr
    listed = json.loads(specialist(home, "list", "--json").stdout)["specialists"]
    assert [(each["name"], each["families"]) for each in listed] == [("renamed", 1)]
    specialist(home, "export", "renamed", tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == next(home.glob("specialists/*/*")).read_bytes()
    assert "Removed" in specialist(home, "remove", "renamed").stdout
    assert not list(home.glob("specialists/*/*"))
