import pytest

from benchmarks.writing import hits_at


def test_a_peer_gets_the_most_hits_that_its_curve_reaches_within_our_perplexity():
    curve = [(1.21, 80.0), (1.21**3, 90.0)]
    assert hits_at(1.1, curve) == pytest.approx(65)
    assert hits_at(1.21**2, curve) == pytest.approx(85)
    assert hits_at(9.0, curve) == 90
    assert hits_at(1.3, [(1.1, 80.0), (1.5, 60.0)]) == 80
