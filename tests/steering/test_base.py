from dataclasses import dataclass, replace

import numpy as np
import pytest
import tiny
import torch

import noir_lens as nl
from noir_lens.steering.base import Reads, Steering
from noir_lens.steering.origin import Origin


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Echo(Steering):
    """Writes into layer 1 what the heads of layer 0 held at the answer position."""

    gain: float

    entry_layers = (1,)
    reads = Reads(layers=(0,), frame=(0, 0))
    summary = to_frame = plot = NotImplemented

    def additions(self, views):
        return {1: self.gain * views[:, 0, 0].flatten(1)}

    def _scaled(self, scale):
        return replace(self, gain=scale * self.gain)


def test_a_new_kind_of_steering_says_only_what_it_reads_and_adds():
    model, task, seen = tiny.model(), tiny.task(6), []
    echo = Echo(origin=Origin.of(nl.record(model, task)), relative_norm=1, method="echo", gain=3)

    def write(stream, hook):
        stream[:, -1] += 3 * seen.pop()
        return stream

    def read(z, hook):
        seen.append(z[:, -1].flatten(1))
        return z

    hooks = [("blocks.0.attn.hook_z", read), ("blocks.1.hook_resid_pre", write)]
    expected = tiny.label_logits(model, task, fwd_hooks=hooks)
    assert not np.allclose(expected, tiny.label_logits(model, task), atol=0.01)
    with echo.apply(model):
        live = tiny.label_logits(model, task)
    replayed, curve = nl.evaluate(model, task, echo), nl.chronometry(model, task, steering=echo)
    for logits in (live, replayed.logits, curve.logits[:, -1]):
        np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_a_saved_relay_holds_its_own_constants(tmp_path):
    recording = nl.record(tiny.model(), tiny.task(16))
    steering = nl.discover(recording.net.model, recording.task, method="relay").steering
    reader, views = steering.reader, recording.trace.views
    places = torch.cat([3 - reader.places[:, :1], reader.places[:, 1:]], 1)
    other = replace(reader, places=places, views=reader.views[::-1], half_score=0.0, rank_decay=1.0)
    loaded = nl.load(replace(steering, reader=other).save(tmp_path / "relay.safetensors"))
    unit = torch.nn.functional.normalize(reader.score(views), dim=-1)
    torch.testing.assert_close(loaded.reader.score(views), unit)
    table = loaded.to_frame()
    assert table["view"].equals(steering.to_frame()["view"])
    assert table["weight"][0] / table["weight"][1] == pytest.approx(np.e)
