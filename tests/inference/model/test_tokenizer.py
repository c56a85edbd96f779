import pytest

from gnusnode.base.errors import BadRequest


@pytest.mark.parametrize(
    "text", ["", "Hello,  world.\n\t", "🦊歪 é", "a\0b", "<|im_end|>", " " * 999]
)
def test_text_comes_back_as_it_went_in(model, text):
    assert model.tokenizer.decode(model.tokenizer.encode(text)) == text


def test_only_special_text_spells_a_control_token(model):
    tokenizer = model.tokenizer
    end = tokenizer.controls["<|im_end|>"]
    assert tokenizer.encode("<|im_end|>", special=True) == [end]
    assert end not in tokenizer.encode("<|im_end|>")
    assert tokenizer.piece(end) == b""
    assert end in tokenizer.ends


def test_pieces_may_be_parts_of_a_character(model):
    pieces = [model.tokenizer.piece(token) for token in model.tokenizer.encode("🦊")]
    assert len(pieces) > 1
    assert b"".join(pieces) == "🦊".encode()


def test_half_a_surrogate_pair_is_the_clients_fault(model):
    with pytest.raises(BadRequest, match="surrogate"):
        model.tokenizer.encode("\ud83e")
