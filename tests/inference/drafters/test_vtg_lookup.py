from gnusnode.inference.drafters.drafter import DraftContext, DraftRequest
from gnusnode.inference.drafters.vtg_lookup import VtgLookup
from gnusnode.inference.model.messages import Message
from tests.support.engines import prompt_of
from tests.support.graphs import PROMPT, TOPIC, graph_in, published_by, receive, teach


def guesses(graph, model, prompt=PROMPT):
    guess = VtgLookup(graph, model.tokenizer).open(DraftRequest(TOPIC, tuple(prompt), (), None))
    return list(guess(DraftContext(list(prompt), len(prompt), 0, None, None, 0)))


def test_it_offers_several_tokens_likeliest_first_and_counts_the_proposal(tmp_path, model):
    graph = graph_in(tmp_path)
    for token, times in ((7, 2), (8, 5), (9, 1)):
        teach(graph, [token], times)
    offered = guesses(graph, model)
    assert [guess.token for guess in offered] == [8, 7, 9]
    assert sum(guess.chance for guess in offered) < 1
    assert graph.stats().by_kind["token_block"].proposed == 1


def test_a_known_value_that_the_question_mentions_beats_a_commoner_one(tmp_path, model):
    def prompt(question):
        system = Message("system", "Name the colour: Red or Green.")
        return prompt_of(model.template, [system, Message("user", question)])

    graph = graph_in(tmp_path)
    (red,), (green,) = model.tokenizer.encode("Red"), model.tokenizer.encode("Green")
    teach(graph, [red], 6, prompt=prompt("A tomato."))
    teach(graph, [green], 3, prompt=prompt("A frog."))
    assert guesses(graph, model, prompt("A door."))[0].token == red
    favoured = guesses(graph, model, prompt("A green door."))
    assert favoured[0].token == green
    assert sum(guess.chance for guess in favoured) < 1


def test_peer_edges_are_evidence_of_another_kind_than_the_nodes_own(tmp_path, model):
    author, peer = graph_in(tmp_path), graph_in(tmp_path / "peer")
    teach(author, [7])
    receive(peer, published_by(1, author))
    assert guesses(peer, model)[0].evidence != guesses(author, model)[0].evidence


def test_a_guess_is_the_swarms_only_until_the_node_has_verified_it_itself(tmp_path, model):
    author, peer = graph_in(tmp_path), graph_in(tmp_path / "peer")
    teach(author, [7])
    receive(peer, published_by(1, author))
    assert guesses(peer, model)[0].from_peers
    teach(peer, [7], 1)
    assert not guesses(peer, model)[0].from_peers


def test_a_peers_token_beyond_the_vocabulary_is_never_guessed(tmp_path, model):
    author, peer = graph_in(tmp_path), graph_in(tmp_path / "peer")
    for token in (model.tokenizer.size - 1, model.tokenizer.size, 2**32 - 1):
        teach(author, [token])
    receive(peer, published_by(1, author))
    assert [guess.token for guess in guesses(peer, model)] == [model.tokenizer.size - 1]
