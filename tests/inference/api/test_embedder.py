"""Embeddings through each route. `tests.system.embeddings` compares them with the reference."""

import numpy as np
import ollama
import openai
import pytest

from gnusnode.base.errors import BadRequest, Unavailable
from gnusnode.inference.api.embedder import Embedder
from tests.support.http_clients import metric, openai_client

TEXTS = ["A cat sat on the mat.", "A kitten rests on a rug.", "Interest rates rose again."]
LONG = "sea " * 300


@pytest.fixture(scope="module")
def embed(kiosk):
    with openai_client(kiosk) as client:
        yield lambda texts, **fields: client.embeddings.create(model="any", input=texts, **fields)


def vectors(response):
    return np.array([each.embedding for each in response.data])


def test_like_texts_get_like_unit_vectors(kiosk, embed):
    made = embed(TEXTS)
    cosines = vectors(made) @ vectors(made).T
    assert np.allclose(cosines.diagonal(), 1, atol=1e-5)
    assert cosines[0, 1] > 0.5 > 0.1 > cosines[0, 2]
    assert (made.model, made.usage.prompt_tokens) == ("all-minilm", 25)
    assert metric(kiosk.http.get("/metrics").text, "tokens_total", kind="embedded") >= 25


def test_every_route_and_encoding_gives_the_same_vectors(kiosk, embed):
    expected = vectors(embed(TEXTS))
    assert np.array_equal(vectors(embed(TEXTS, encoding_format="float")), expected)
    with ollama.Client(kiosk.url) as client:
        assert np.array_equal(client.embed("all-minilm:latest", TEXTS).embeddings, expected)
        assert np.array_equal(client.embeddings("all-minilm", TEXTS[1]).embedding, expected[1])


def test_vectors_come_under_the_name_of_the_model_that_made_them(kiosk):
    for route in "/v1/embeddings", "/api/embed", "/api/embeddings":
        made = kiosk.http.post(route, json={"model": "nomic-embed-text", "input": "Hello"})
        assert made.json()["model"] == "all-minilm"


def test_fewer_dimensions_are_the_first_ones_made_a_unit_again(embed):
    start = vectors(embed(TEXTS[0]))[0, :8]
    assert np.allclose(vectors(embed(TEXTS[0], dimensions=8))[0], start / np.linalg.norm(start))


@pytest.mark.parametrize(
    ("texts", "fields", "cause"),
    [
        (LONG, {}, "302 tokens, and all-minilm takes 256"),
        ("a" * 1_000_000, {}, "1000000 characters"),
        ([[791, 8415]], {}, "check_embedding_ctx_length"),
        ([], {}, "at least 1"),
        ("a", {"dimensions": 385}, "384"),
    ],
    ids=["long", "vast", "tokens", "none", "dimensions"],
)
def test_bad_input_is_refused_with_its_cause(embed, texts, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        embed(texts, **fields)


def test_ollamas_route_cuts_a_long_text_unless_told_not_to(kiosk):
    assert kiosk.http.post("/api/embed", json={"input": LONG}).json()["prompt_eval_count"] == 256
    assert kiosk.http.post("/api/embed", json={"input": LONG, "truncate": False}).status_code == 400


@pytest.mark.parametrize("route", ["/v1/embeddings", "/api/embed"])
def test_embeddings_are_off_by_default_and_the_error_says_how_to_turn_them_on(daemon, route):
    response = daemon.http.post(route, json={"input": "Hello"})
    assert response.status_code == 400 and "api.embedding_model" in response.text


async def test_the_model_follows_the_setting_through_a_bad_value(nursery, tmp_path):
    embedder = Embedder()
    nursery.start_soon(embedder.run)
    embedder.use(str(tmp_path / "missing.gguf"), 1)
    with pytest.raises(Unavailable, match="cannot load"):
        await embedder.model()
    embedder.use("all-minilm", 1)
    assert (await embedder.model()).dimensions == 384
    embedder.use(None, 1)
    with pytest.raises(BadRequest, match="are off"):
        await embedder.model()
