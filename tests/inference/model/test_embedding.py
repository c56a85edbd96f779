import json
import string
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from gnusnode.base.errors import BadRequest, ModelError
from gnusnode.inference.model.embedding import EmbeddingModel
from gnusnode.inference.model.files import cache
from tests.inference.model.checkpoints import edit_json
from tests.inference.model.hubs import REPOSITORY
from tests.inference.model.networks import distance, randomise

LETTERS = [*string.ascii_lowercase, *"\u1112\u1161\u11ab"]  # and the three of one Hangul syllable
PIECES = ["[UNK]", "[PAD]", "[SEP]", "[CLS]", "!", "cafe", *LETTERS, *(f"##{c}" for c in LETTERS)]
TEXTS = ["", "Caf\u00e9s open!", "\ud55c ? x a\u093e", f"a {'b' * 101} c"]


def write_bert(folder, pooling="mean_tokens", modules=("Pooling", "Normalize")):
    """Saves it as sentence-transformers does, and returns a text's token vectors."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    sizes = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 64}
    config = BertConfig(vocab_size=len(PIECES), num_hidden_layers=2, num_attention_heads=2, **sizes)
    network = BertModel(config).eval()
    randomise(network.parameters())
    tokenizer = BertTokenizer({piece: token for token, piece in enumerate(PIECES)})
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    listed = [{"type": f"sentence_transformers.models.{m}", "path": f"1_{m}"} for m in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling/config.json", **{f"pooling_mode_{pooling}": True})
    edit_json(folder / "sentence_bert_config.json", max_seq_length=32)

    @torch.no_grad()
    def states(text):
        inputs = tokenizer(text, return_tensors="pt", truncation=True, max_length=32)
        return network(**inputs).last_hidden_state[0].numpy()

    return states


def publish(hub, folder):
    hub.files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.*")}


@pytest.fixture
def pulled(hub, tmp_path):
    """A tiny BERT from the hub, and its reference."""
    states = write_bert(folder := tmp_path / "bert")
    publish(hub, folder)
    with closing(EmbeddingModel.load(f"{REPOSITORY}:f16", threads=1)) as model:
        yield model, states


def unit_mean(states):
    return states.mean(0) / np.linalg.norm(states.mean(0))


def test_vectors_and_token_counts_are_the_references(pulled):
    model, states = pulled
    with ThreadPoolExecutor(4) as pool:
        embeddings = list(pool.map(model.embed, TEXTS))
    for text, embedding in zip(TEXTS, embeddings, strict=True):
        assert embedding.tokens == len(states(text))
        assert distance(embedding.vector, unit_mean(states(text))) < 0.005


def test_a_text_past_the_context_is_refused_or_cut_as_the_reference_cuts_it(pulled):
    model, states = pulled
    assert model.embed("a " * 30).tokens == model.context == 32
    with pytest.raises(BadRequest, match=r"33 tokens.*takes 32"):
        model.embed("a " * 31)
    text = "a b c " * 20
    assert distance(model.embed(text, truncate=True).vector, unit_mean(states(text))) < 0.005


def test_a_closed_model_says_so(pulled):
    pulled[0].close()
    with pytest.raises(ModelError, match="closed"):
        pulled[0].embed("a")


def test_pooling_is_as_declared_and_the_length_is_1_without_a_normalize_module(hub, tmp_path):
    states = write_bert(tmp_path / "bert", "cls_token", modules=("Pooling",))
    with closing(EmbeddingModel.load(str(tmp_path / "bert"), threads=1)) as model:
        assert distance(model.embed("a cafe").vector, unit_mean(states("a cafe")[:1])) < 0.02


def as_version_6(folder, **whole):
    """Its limit is the tokenizer's, and it has a default prompt."""
    (folder / "sentence_bert_config.json").write_text("{}")
    edit_json(folder / "tokenizer_config.json", model_max_length=32)
    whole |= {"prompts": {"query": "q! ", "document": "d! "}, "default_prompt_name": "query"}
    edit_json(folder / "config_sentence_transformers.json", **whole)


@pytest.mark.parametrize(
    ("pooling", "pooled"),
    [
        ({"pooling_mode": "mean"}, slice(None)),
        ({"pooling_mode": "mean", "include_prompt": False}, slice(3, None)),
        ({"pooling_mode": "cls", "include_prompt": False}, slice(3, 4)),
    ],
)
def test_the_default_prompt_and_each_declared_limit_apply(hub, tmp_path, pooling, pooled):
    states = write_bert(folder := tmp_path / "bert")
    as_version_6(folder, truncate_dim=48)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    with closing(EmbeddingModel.load(f"{folder}:f16", threads=1)) as model:
        assert (model.context, model.dimensions) == (32, 48)
        for text in "a cafe", "a b c " * 20:
            expected = unit_mean(states(f"q! {text}")[pooled, :48])
            assert distance(model.embed(text, truncate=True).vector, expected) < 0.005


def test_an_older_conversion_is_replaced_from_its_own_commit_once_the_hub_answers(hub, tmp_path):
    def vector():
        with closing(EmbeddingModel.load(f"{REPOSITORY}:f16", threads=1)) as model:
            return model.embed("a cafe").vector

    states = write_bert(folder := tmp_path / "bert")
    publish(hub, folder)
    without_prompt = vector()
    (entry,) = cache.entries()
    entry.record.write({key: entry.fact(key) for key in ("name", "origin", "sha256")})
    as_version_6(folder)
    publish(hub, folder)

    hub.refusals = {len(hub.paths): (404, {})}
    assert np.array_equal(vector(), without_prompt)
    hub.paths.clear()
    hub.refusals.clear()
    assert distance(vector(), unit_mean(states("q! a cafe"))) < 0.005
    assert f"/revision/{hub.commit}" in hub.paths[0]
    hub.paths.clear()
    vector()
    assert not hub.paths


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"pooling": "max_tokens"}, "pools by 'max_tokens'"), ({"modules": ["Dense"]}, "a Dense")],
)
def test_a_step_that_llama_cpp_lacks_is_named(hub, tmp_path, options, cause):
    write_bert(tmp_path / "bert", **options)
    with pytest.raises(ModelError, match=cause):
        EmbeddingModel.load(str(tmp_path / "bert"))


def test_a_language_model_is_refused(hub):
    with pytest.raises(ModelError, match="not an embedding model"):
        EmbeddingModel.load(REPOSITORY)
