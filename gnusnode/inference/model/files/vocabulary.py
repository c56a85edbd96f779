"""A checkpoint's tokenizer, special tokens and chat template, as GGUF metadata."""

import re
from pathlib import Path

import gguf
import structlog
from gguf import TokenType

from gnusnode.base.constants import Json
from gnusnode.inference.model.files.checkpoint import read_json, unsupported

log = structlog.get_logger()

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_WORDS = _QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# llama.cpp's name for each way of splitting text into words.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_QWEN2_WORDS, "ByteLevel"): "qwen2",
    (_LLAMA3_WORDS, "ByteLevel"): "dbrx",
}
_SPACE = "\u2581"  # as SentencePiece writes it
# Some tokenizers leave `special` off tokens that users' text must never be able to spell.
_MEANT_AS_CONTROL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused\d+>|<pad>|<mask>")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")

Vocabulary = list[tuple[str, TokenType]]


def describe_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Json, ends: object) -> None:
    """`ends` is the `eos_token_id` that generation stops at: one id, a list or None."""
    tokenizer = read_json(folder / "tokenizer.json")
    options = read_json(folder / "tokenizer_config.json")
    model = tokenizer["model"]
    if model.get("type") == "WordPiece":
        describe = _word_pieces
    elif model.get("type") == "BPE":
        describe = _sentence_pieces if model.get("byte_fallback") else _byte_pairs
    else:
        raise unsupported("this kind of tokenizer")
    vocabulary = _vocabulary(tokenizer, config["vocab_size"])
    describe(writer, tokenizer, vocabulary)

    first, last = _added_around_text(tokenizer)
    texts = [text for text, _ in vocabulary]
    bos = _token_id(first or options.get("bos_token"), texts, config.get("bos_token_id"))
    eos = _token_id(options.get("eos_token") or last, texts, config.get("eos_token_id"))
    if bos is not None:
        writer.add_bos_token_id(bos)
    _describe_ends(writer, [eos, *(ends if isinstance(ends, list) else [ends])], texts)
    writer.add_add_bos_token(bool(first or options.get("add_bos_token")))
    if last and describe is _word_pieces:
        writer.add_sep_token_id(texts.index(last))

    if (template := folder / "chat_template.jinja").exists():
        writer.add_chat_template(template.read_text(encoding="utf-8-sig"))
    elif options.get("chat_template"):
        writer.add_chat_template(options["chat_template"])


def _vocabulary(tokenizer: Json, size: int) -> Vocabulary:
    known = {token: (text, TokenType.NORMAL) for text, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", ()):
        control = added["special"] or _MEANT_AS_CONTROL.fullmatch(added["content"])
        kind = TokenType.CONTROL if control else TokenType.USER_DEFINED
        known[added["id"]] = added["content"], kind
    return [known.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]


def _byte_pairs(writer: gguf.GGUFWriter, tokenizer: Json, vocabulary: Vocabulary) -> None:
    steps = _steps(tokenizer, "pre_tokenizer", "pretokenizers")
    shape = tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps)
    if shape not in _PRE_TOKENIZERS:
        raise unsupported("this kind of tokenizer")
    name = _PRE_TOKENIZERS[shape]
    if name == "dbrx" and tokenizer["model"].get("ignore_merges"):
        name = "llama-bpe"  # the same words, but one that is in the vocabulary is never split
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    _add_tokens(writer, vocabulary)
    writer.add_token_merges([" ".join(pair) for pair in _merges(tokenizer)])


def _sentence_pieces(writer: gguf.GGUFWriter, tokenizer: Json, vocabulary: Vocabulary) -> None:
    normalisers = _normalisers(tokenizer)
    if normalisers.keys() - {"Prepend"} != {"Replace"}:
        raise unsupported("this kind of tokenizer")

    def stored(text: str, kind: TokenType) -> tuple[str, TokenType]:
        if _BYTE.fullmatch(text):
            return text, TokenType.BYTE
        # llama.cpp looks for added tokens before it replaces spaces.
        return text.replace(_SPACE, " ") if kind == TokenType.USER_DEFINED else text, kind

    # llama.cpp joins the neighbours that make the token with the highest score.
    merges = _merges(tokenizer)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    _add_tokens(writer, [stored(text, kind) for text, kind in vocabulary])
    writer.add_token_scores([-float(ranks.get(text, len(merges))) for text, _ in vocabulary])
    writer.add_add_space_prefix("Prepend" in normalisers)


def _word_pieces(writer: gguf.GGUFWriter, tokenizer: Json, vocabulary: Vocabulary) -> None:
    model, normaliser = tokenizer["model"], _normalisers(tokenizer).get("BertNormalizer", {})
    inner = model["continuing_subword_prefix"]

    def stored(text: str, kind: TokenType) -> tuple[str, TokenType]:
        if kind != TokenType.NORMAL:
            return text, kind
        # llama.cpp marks the pieces that begin a word, where BERT marks those that do not.
        return text.removeprefix(inner) if text.startswith(inner) else _SPACE + text, kind

    writer.add_tokenizer_model("bert")
    _add_tokens(writer, [stored(text, kind) for text, kind in vocabulary])
    writer.add_unk_token_id(model["vocab"][model["unk_token"]])
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", bool(normaliser.get("lowercase")))
    if (strip := normaliser.get("strip_accents")) is not None:
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strip)


def _add_tokens(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
    writer.add_token_list([text for text, _ in vocabulary])
    writer.add_token_types([kind for _, kind in vocabulary])


def _merges(tokenizer: Json) -> list[list[str]]:
    merges = tokenizer["model"]["merges"]
    return [pair.split(" ") if isinstance(pair, str) else pair for pair in merges]


def _steps(tokenizer: Json, stage: str, sequence: str) -> list[Json]:
    """A stage of the tokenizer is absent, one step, or a sequence of steps."""
    whole = tokenizer.get(stage)
    return list(whole.get(sequence, [whole])) if whole else []


def _normalisers(tokenizer: Json) -> dict[str, Json]:
    return {step["type"]: step for step in _steps(tokenizer, "normalizer", "normalizers")}


def _added_around_text(tokenizer: Json) -> tuple[str | None, str | None]:
    """The tokens that the post-processor puts before and after a text."""
    for step in _steps(tokenizer, "post_processor", "processors"):
        if step["type"] == "TemplateProcessing":
            pieces = [piece.get("SpecialToken", {}).get("id") for piece in step["single"]]
            return pieces[0], pieces[-1]
        if step["type"] == "BertProcessing":
            return step["cls"][0], step["sep"][0]
    return None, None


def _token_id(token: str | Json | None, texts: list[str], otherwise: object) -> int | None:
    if token:
        return texts.index(token if isinstance(token, str) else token["content"])
    return otherwise if isinstance(otherwise, int) else None


def _describe_ends(writer: gguf.GGUFWriter, tokens: list[int | None], texts: list[str]) -> None:
    ends = [one for one in dict.fromkeys(tokens) if one is not None and 0 <= one < len(texts)]
    keys = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(keys, ends, strict=False):
        add(token)
    if others := [texts[token] for token in ends[len(keys) :]]:
        log.warning("GGUF holds three end tokens; put these in model.stop_tokens", tokens=others)
