import numpy as np
import pytest
import tiny
import torch
from devices import DEVICE

import noir_lens as nl


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_patterns_are_those_that_transformer_lens_caches(name, tmp_path):
    model, task, heads = tiny.model(name), tiny.completions(5), [(1, 3), (0, 2)]
    result = nl.load(nl.attention(model, task, heads=heads).save(tmp_path / "a.safetensors"))
    for row, tokens in enumerate(task.tokens(model)):
        cache = model.run_with_cache(torch.tensor([tokens], device=DEVICE))[1]
        expected = torch.stack(
            [cache[f"blocks.{n}.attn.hook_pattern"][0, h] for n, h in heads]
        ).cpu()
        np.testing.assert_allclose(result.pattern(row), expected, atol=1e-5)
        assert "".join(result.tokens[row]).endswith(task.prompts[row])
    assert result.to_frame()["position"].iloc[-1] == expected[1, -1].argmax()
    np.testing.assert_array_equal(result.plot(2).data[1].z, result.pattern(2)[1])


def test_a_character_that_takes_several_tokens_is_shown_whole():
    tokens = nl.attention(tiny.model(), "the film 😀é", [(0, 0)]).tokens[0]
    assert tokens[-6:] == ("😀 1/4", "😀 2/4", "😀 3/4", "😀 4/4", "é 1/2", "é 2/2")
