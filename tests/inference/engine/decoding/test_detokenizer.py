from hypothesis import given, settings
from hypothesis import strategies as st

from gnusnode.inference.engine.decoding.detokenizer import Detokenizer

TEXT = st.text("ab🦊歪", max_size=12)


def released(pieces, stops):
    transcript, parts = Detokenizer(stops), []
    for piece in pieces:
        transcript.add(piece)
        if transcript.stopped:
            break
        parts.append(transcript.release(final=False))
    return "".join(parts) + transcript.release(final=True)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TEXT, TEXT.filter(bool), st.integers(1, 5))
def test_text_ends_before_the_stop_string_however_its_bytes_are_cut(text, stop, size):
    data = text.encode()
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    assert released(pieces, (stop,)) == text.partition(stop)[0]


def test_half_a_character_is_never_released():
    assert released([b"a", "🦊".encode()[:2]], ()) == "a"


def test_the_earliest_of_several_stop_strings_wins():
    assert released([b"one two three"], ("three", "two")) == "one "
