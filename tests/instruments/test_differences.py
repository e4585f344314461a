import numpy as np
import pytest
import tiny
import torch

import noir_lens as nl


def scaled(layer, head, factor):
    def scale(z, hook):
        return z * torch.where(torch.arange(z.shape[2]) == head, factor, 1)[:, None].to(z)

    return [(f"blocks.{layer}.attn.hook_z", scale)]


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_a_changed_head_is_named_alone_with_the_effect_that_it_really_has(name):
    before, after, task = tiny.model(name), tiny.model(name), tiny.task(6)
    with after.hooks(fwd_hooks=scaled(0, 2, 0.97)):
        found = nl.diff(before, after, task)
        expected = nl.evaluate(after, task).margins - nl.evaluate(before, task).margins
    np.testing.assert_allclose(found.margins[1] - found.margins[0], expected, atol=1e-4)
    np.testing.assert_allclose(found.heads[:, 0, 2], expected, atol=0.1 * np.abs(expected).max())
    assert found.overview()["part"].tolist() == ["L0H2"] and found.top_heads == [(0, 2)]


@pytest.mark.parametrize("task", [tiny.task(6), tiny.completions(4)], ids=["task", "completions"])
@pytest.mark.parametrize(
    ("weight", "part"),
    [("h.1.attn.c_proj", "L1H3"), ("h.2.attn.c_proj", "L2H3"), ("h.0.mlp.c_proj", "L0 MLP")],
)
def test_edited_weights_are_found_where_they_are(task, weight, part):
    edited = tiny.huggingface()
    edited.transformer.get_submodule(weight).weight.data[24:32] = 0
    found = nl.diff(tiny.model(), tiny.bridge_of(edited, "edited"), task)
    assert found.overview()["part"].tolist() == [part] and part in repr(found)


def test_a_model_does_not_differ_from_itself(tmp_path):
    model = tiny.model("bridge-llama")
    found = nl.load(nl.diff(model, model, tiny.task(6)).save(tmp_path / "diff.safetensors"))
    assert not found.heads.any() and not found.mlps.any() and not found.top_heads
    assert "do not differ" in repr(found) and found.plot().data


def test_a_change_outside_the_blocks_is_said_to_be_there():
    edited = tiny.huggingface()
    edited.transformer.ln_f.bias.data += 1
    assert "No head or MLP" in repr(
        nl.diff(tiny.model(), tiny.bridge_of(edited, "b"), tiny.task(6))
    )


def test_models_of_different_shapes_are_refused():
    with pytest.raises(nl.NoirLensError, match="compare their fingerprints"):
        nl.diff(tiny.model(), tiny.model(n_layer=2), tiny.task(6))
