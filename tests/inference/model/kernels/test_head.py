import pytest

from tests.inference.model.kernels.random_heads import SHAPES, both_guesses


@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernels_guess_as_the_network_does(kernels, shape):
    for ours, plain in both_guesses(shape):
        shares = [choice.probability for choice in plain]
        assert [choice.probability for choice in ours] == pytest.approx(shares, rel=0.05)
        assert ours[0].token == plain[0].token or shares[0] < 1.05 * shares[1]
