from gnusnode.drafters.drafter import Brief, Path
from gnusnode.drafters.vtg_lookup import VtgLookup
from tests.vtg.teaching import PROMPT, TOPIC, graph_in, hear, issued_by, teach


def guesses(graph, vocab_size=1000):
    guess = VtgLookup(graph, vocab_size).open(Brief(TOPIC, PROMPT, (), None))
    return guess(Path(list(PROMPT), len(PROMPT), 0, None, None, 0))


def test_it_offers_several_tokens_likeliest_first_and_counts_the_proposal(tmp_path):
    graph = graph_in(tmp_path)
    for token, times in ((7, 2), (8, 5), (9, 1)):
        teach(graph, [token], times)
    offered = guesses(graph)
    assert [guess.token for guess in offered] == [8, 7, 9]
    assert sum(guess.chance for guess in offered) < 1
    assert graph.stats().by_kind["token_block"].proposed == 1


def test_hearsay_is_evidence_of_another_kind_than_the_nodes_own(tmp_path):
    author, peer = graph_in(tmp_path), graph_in(tmp_path / "peer")
    teach(author, [7])
    hear(peer, issued_by(1, author))
    assert guesses(peer)[0].evidence != guesses(author)[0].evidence


def test_a_peers_token_beyond_the_vocabulary_is_never_guessed(tmp_path):
    author, peer = graph_in(tmp_path), graph_in(tmp_path / "peer")
    teach(author, [2**32 - 1])
    hear(peer, issued_by(1, author))
    assert guesses(peer) == []
    assert guesses(peer, vocab_size=2**32)
