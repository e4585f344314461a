import pytest
import tiny
import torch

from noir_lens.engine import decoding
from noir_lens.model import as_network

STARTS = [[5, 6, 7, 8, 9], [5, 6, 10], [5, 6]]
STEPS = [[[11, 12, 13], [14], [15, 16]], [[17], [], [18]]]


def hooked_logits(model, tokens, vectors):
    names = {1: "blocks.1.hook_resid_pre", 3: "blocks.2.hook_resid_post"}
    hooks = [(names[n], lambda x, hook, v=v: x + v.to(x)) for n, v in vectors.items()]
    return model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=hooks)[0]


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_growing_rows_match_hooked_passes_with_or_without_a_cache(name):
    net = as_network(model := tiny.model(name))
    noise = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0))
    for packs, own in ((True, False), (True, True), (False, True)):
        vectors = {1: noise[0], 3: noise[1]} if own else {1: noise[0, 0], 3: noise[1, 0]}
        rows = [list(start) for start in STARTS]
        with net.evaluating():
            decoder = decoding.Decoder(net, STARTS, 12, vectors, packs)
            for step in STEPS:
                decoder.feed([[20, 21]] * 3, keep=False)
                found, expected = net.logits(decoder.feed(step)), []
                for row, new in enumerate(step):
                    rows[row] += new
                    added = {n: v[row] if own else v for n, v in vectors.items()}
                    expected += hooked_logits(model, rows[row], added)[len(rows[row]) - len(new) :]
                torch.testing.assert_close(found, torch.stack(expected), atol=2e-4, rtol=1e-4)
