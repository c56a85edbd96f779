from gnusnode.inference.verifiers.verifier_elm import chance_of_yes


def test_impossible_odds_from_a_peer_still_give_a_chance():
    assert chance_of_yes([(b" Yes", 1e300), (b"no", 0.0)]) == 0.5
