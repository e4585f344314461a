"""A steering at a multiple of its magnitude."""

from dataclasses import replace

from noir_lens.relay import RelaySteering
from noir_lens.steering import ConstantSteering, Steering


def scaled(steering: Steering, scale: float) -> Steering:
    """At scale 0 a constant vector is gone, but the relay still takes off the label bias.

    `relative_norm` is scaled too, which for the relay is only an estimate.
    """
    norm = scale * steering.relative_norm
    if isinstance(steering, RelaySteering):
        return replace(steering, magnitude=scale * steering.magnitude, relative_norm=norm)
    assert isinstance(steering, ConstantSteering)
    vectors = {layer: scale * vector for layer, vector in steering.vectors.items()}
    return replace(steering, vectors=vectors, relative_norm=norm)
