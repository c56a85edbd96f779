import json
from contextlib import ExitStack, closing

import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from structlog.testing import capture_logs
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from gnusnode.inference.model.files import vocabulary
from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.sampling import RecommendedSampling
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.checkpoints import CONTROLS, TOKENS, edit_json, write_checkpoint

CORPUS = [vocabulary.__doc__, json.__doc__]
TEXT = 'It\'s  12345 chat tokens,\n\n    >>> json.dumps({"caf\u00e9": "\u6771"})<tool>  e\u0301'
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GNUSNODE_CACHE", str(tmp_path / "cache"))
    return write_checkpoint(tmp_path / "tiny")


@pytest.fixture
def load(folder):
    def load(**settings):
        model = load_model(ModelSettings(name=str(folder), threads=1, kernels="stock", **settings))
        stack.enter_context(closing(model.runtime))
        return model

    with ExitStack() as stack:
        yield load


def byte_pairs(words, **options):
    tokenizer = tokenizers.Tokenizer(models.BPE(**options))
    split = pre_tokenizers.Split(tokenizers.Regex(words), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=to_bytes.alphabet())
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentence_pieces(*first):
    tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", "\u2581")])
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=600, special_tokens=BYTES))
    # The bytes belong to the vocabulary, but are not added tokens.
    return tokenizers.Tokenizer.from_str(
        json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})
    )


def use(tokenizer, folder):
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens([tokenizers.AddedToken("<tool>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", vocab_size=tokenizer.get_vocab_size())
    weights = load_file(folder / "model.safetensors")
    rows = weights["model.embed_tokens.weight"].repeat(3, axis=0)[: tokenizer.get_vocab_size()]
    save_file(weights | {"model.embed_tokens.weight": rows}, folder / "model.safetensors")


@pytest.mark.parametrize(
    "make",
    [
        lambda: byte_pairs(vocabulary._QWEN2_WORDS),
        lambda: byte_pairs(vocabulary._LLAMA3_WORDS),
        lambda: byte_pairs(vocabulary._LLAMA3_WORDS, ignore_merges=True),
        sentence_pieces,
        lambda: sentence_pieces(normalizers.Prepend("\u2581")),
    ],
    ids=["qwen", "granite", "llama3", "gemma", "llama2"],
)
def test_llama_cpp_splits_text_as_the_checkpoints_tokenizer_does(folder, load, make):
    use(reference := make(), folder)
    assert load().tokenizer.encode(TEXT) == reference.encode(TEXT).ids


def test_a_first_token_that_only_the_post_processor_declares_is_added(folder, load):
    (folder / "tokenizer_config.json").write_text("{}")
    use(tokenizer := byte_pairs(vocabulary._LLAMA3_WORDS, ignore_merges=True), folder)
    assert load().tokenizer.bos is None
    first = CONTROLS[1], tokenizer.token_to_id(CONTROLS[1])
    template = processors.TemplateProcessing(f"{first[0]} $A", special_tokens=[first])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    use(tokenizer, folder)
    assert load().tokenizer.bos == first[1]


def test_text_cannot_spell_an_added_token_that_looks_like_a_control(folder, load):
    (reference := byte_pairs(vocabulary._LLAMA3_WORDS)).add_tokens(["<|role|>"])
    use(reference, folder)
    tokenizer = load().tokenizer
    assert tokenizer.encode("<|role|>", special=True) == [reference.token_to_id("<|role|>")]
    assert len(tokenizer.encode("<|role|>")) > 1
    assert tokenizer.encode("<tool>") == [reference.token_to_id("<tool>")]


def test_the_generation_config_adds_end_tokens_and_names_those_that_do_not_fit(folder, load):
    assert not {50, 51} & load().stop_tokens
    edit_json(folder / "generation_config.json", eos_token_id=[50, 2, 51, 52])
    with capture_logs() as logs:
        assert {2, 50, 51} <= load().stop_tokens
    assert [entry["tokens"] for entry in logs if "tokens" in entry] == [[TOKENS[52]]]


def test_the_operators_sampling_stands_over_the_generation_configs(folder, load):
    assert load().sampling == RecommendedSampling(0.8, 0.95, 40, 0.05)
    edit_json(folder / "generation_config.json", temperature=0.6, top_p=0.95, top_k=20, min_p=7)
    model = load(temperature=0, min_p=0.1)
    assert model.sampling == RecommendedSampling(0.6, 0.95, 20, 0)
    assert model.sampling.overridden(model.settings) == RecommendedSampling(0, 0.95, 20, 0.1)
