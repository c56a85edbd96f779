from gnusnode.inference.drafters.context_lookup import ContextLookup
from gnusnode.inference.drafters.drafter import DraftContext, DraftRequest
from gnusnode.inference.vtg.types import GraphScope
from tests.support.engines import DECISIONS


def guess(model, prompt, answer, prediction=""):
    encode = model.tokenizer.encode
    topic = GraphScope("default", "f", "code")
    draft_request = DraftRequest(topic, tuple(encode(prompt)), tuple(encode(prediction)), DECISIONS)
    tokens = encode(prompt) + encode(answer)
    guesser = ContextLookup(model.tokenizer.piece).open(draft_request)
    guesses = guesser(DraftContext(tokens, len(tokens), 0, None, None, 0))
    return guesses and (model.tokenizer.decode([guesses[0].token]), guesses[0])


def test_the_longest_match_wins_and_is_surer(model):
    prompt = "one two three four. zero three five."
    word, long = guess(model, prompt, " one two three")
    other, short = guess(model, prompt, " nine three")
    assert (word, other) == (" four", " five")
    assert long.chance > short.chance


def test_a_copy_is_followed_after_its_first_word_lost_its_space_and_case(model):
    assert guess(model, "Book the golden palace.", '"Golden')[0] == " palace"


def test_the_answer_so_far_is_searched_too(model):
    assert guess(model, "Go:", " red green blue red green")[0] == " blue"


def test_a_prediction_is_drafted_from_its_first_token(model):
    word, first = guess(model, "Fix this.", "", prediction="def main")
    assert (word, first.predicted) == ("def", True)


def test_nothing_is_guessed_after_a_new_token(model):
    assert guess(model, "one two three", " four") == []
