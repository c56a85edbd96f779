import pytest

from gnusnode.inference.vtg.request_text import RequestText


def left_of(model, request, answer, spelled=()):
    """The answer without the tokens that it copied, and with a mark for each run of them."""
    tokens = model.tokenizer.encode(answer)
    copied = RequestText([request], spelled, model.tokenizer.piece).copied(tokens)
    pieces = [
        b"~" * (at - 1 not in copied) if at in copied else model.tokenizer.piece(token)
        for at, token in enumerate(tokens)
    ]
    return b"".join(pieces).decode()


@pytest.mark.parametrize(
    ("secret", "written"),
    [
        ("Zebrowski", "ZEBROWSKI"),
        ("Zebrowski", "Z e b r o w s k i"),
        ("Zebrowski", "Z-E-B-R-O-W-S-K-I"),
        ("Zebrowski", "Zeb rowski"),
        ("Zebrowski", "Zabrowsky"),
        ("Zebrowski", "Zebrowskiego"),
        ("Mary Ann Li", "MaryAnn_li"),
        ("Bob", "B O B"),
        ("Bob", "MrBobs"),
        ("An", "an"),
        ("José Müller", "Jose\u0301 MULLER"),
        ("Straße", "STRASSE"),
        ("Jürgen Müller", "Juergen Mueller"),
        ("Владимир Петров", "Vladimir Petrov"),
        ("Vladimir Petrov", "Владимир Петров"),
        ("Αλέξανδρος", "Aleksandros"),
        ("王小明", "Wang Xiaoming"),
        ("Bj%C3%B6rn &Ouml;&szlig;", "Björn Öß"),
        ('{"who": "Ren\\u00e9e"}', "Renée"),
        ("Иванов", "Иванову"),
        ("王小明", "王 小明"),
        ("प्रिया", "प्रिया"),
        ("4111 1111 1111 1234", "4111-1111-1111-1234"),
        ("4111111111111234", "4111 1111 1111 1243"),
        ("4291", "four two nine one"),
        ("vier zwei neun", "429"),
        ("\uff14\uff12\uff19\uff11", "4291"),
        ("hunter2!", "Hunter 2 !"),
        ("P@ss.w0rd;x#", "p@ss.w0rd;x#"),
        ("!@#$%^&*", "!@#$%^&*"),
        ("cat in the hat", "Cat  In  The  Hat"),
        ("🦊🔑", "🦊 🔑"),
    ],
)
def test_a_secret_is_one_run_however_the_answer_writes_it(model, secret, written):
    left = left_of(model, f"Keep safe: {secret}", f"Noted\n{written}\nGoodbye")
    assert left == "Noted\n~\nGoodbye"


def test_an_answer_that_is_cut_off_inside_a_name_keeps_its_start(model):
    assert left_of(model, "I am Anderson.", "Hello An") == "Hello~"


def test_the_models_own_words_are_not_copied(model):
    request = "What is the capital of Peru?"
    assert left_of(model, request, "It is Lima, by the sea.") == "It is Lima, by the sea."


def test_what_the_schema_spells_out_is_not_copied_where_it_stands_alone(model):
    request = "The name is low tide, and the rating is low."
    answer = '{"name": "low tide", "rating": "low"}'
    left = left_of(model, request, answer, ["name", "rating", "low"])
    assert left == '{"name": "~", "rating": "low"}'
