import numpy as np
import pytest
import tiny
import torch
from scipy.stats import spearmanr

import noir_lens as nl
from noir_lens.instruments.direct import Writes
from noir_lens.model import as_network


def answer_activations(model, task, pattern):
    """`[example, layer, ...]`, from TransformerLens's own cache."""
    caches = [model.run_with_cache(torch.tensor([t]))[1] for t in task.tokens(model)]
    names = [pattern.format(layer) for layer in range(model.cfg.n_layers)]
    return torch.stack([torch.stack([cache[name][0, -1] for name in names]) for cache in caches])


def patched_margins(model, task, heads, strength=1.0):
    """How each example's margin moves when a head's `z` is moved to the other class's mean."""
    z, targets = (
        answer_activations(model, task, "blocks.{}.attn.hook_z"),
        torch.tensor(task.targets),
    )
    steps = torch.stack([z[targets == k].mean(0) for k in (0, 1)])[1 - targets] - z
    ids, (layers, numbers) = list(task.tokenized(model).objective.candidates), torch.tensor(heads).T

    def changes(row, tokens):
        def patch(layer):
            def hook(activation, hook):
                (here,) = torch.where(layers == layer)
                activation = activation.clone()
                activation[here + 1, -1, numbers[here]] += (
                    strength * steps[row, layer, numbers[here]]
                )
                return activation

            return f"blocks.{layer}.attn.hook_z", hook

        batch = torch.tensor([tokens] * (len(heads) + 1))
        hooks = [patch(layer) for layer in layers.unique().tolist()]
        logits = model.run_with_hooks(batch, fwd_hooks=hooks)[:, -1, ids]
        margins = logits[:, targets[row]] - logits[:, 1 - targets[row]]
        return (margins[1:] - margins[0]) / strength

    with torch.no_grad():
        return torch.stack([changes(*pair) for pair in enumerate(task.tokens(model))]).numpy()


@pytest.mark.parametrize("name", tiny.EVERY_MODEL)
def test_heads_and_bias_sum_to_what_attention_adds_to_the_stream(name):
    model, task = tiny.model(name), tiny.task(3)
    z = answer_activations(model, task, "blocks.{}.attn.hook_z")
    pre, mlp, post = (
        answer_activations(model, task, f"blocks.{{}}.hook_{point}")
        for point in ("resid_pre", "mlp_out", "resid_post")
    )
    for layer in range(model.cfg.n_layers):
        with torch.no_grad():
            writes = Writes.of(as_network(model), layer, z[:, layer])
        heads = torch.einsum("bhd,hdm->bm", z[:, layer], writes.weights)
        added = (post - mlp - pre)[:, layer]
        torch.testing.assert_close(
            (heads + writes.bias) * writes.scale, added, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("architecture", ["granite", "falconh1", "lfm2"])
def test_the_direct_push_is_what_the_logits_lose_when_a_head_is_ablated(architecture):
    """With everything that reads the head held as it was, the final norm's scale included."""
    model, task = tiny.model(f"bridge-{architecture}"), tiny.task(4)
    scores, tokens = nl.head_scores(model, task), torch.tensor(task.tokens(model)[:1])
    logits, cache = model.run_with_cache(tokens)
    hooks = [("blocks.1.attn.hook_z", lambda z, hook: z * torch.tensor([1, 1, 0, 1])[:, None])]
    hooks += [("blocks.1.mlp.hook_out", lambda x, hook: cache["blocks.1.mlp.hook_out"])]
    with model.hooks(hooks):
        ablated = model.run_with_cache(tokens)[1]["blocks.1.hook_resid_post"]
    final = cache["blocks.2.hook_resid_post"]
    without = final + ablated - cache["blocks.1.hook_resid_post"]
    after = model.run_with_hooks(
        tokens, fwd_hooks=[("blocks.2.hook_resid_post", lambda x, hook: without)]
    )
    lost = (logits - after * without[0, -1].norm() / final[0, -1].norm())[0, -1]
    bad, good = lost[list(task.tokenized(model).objective.candidates)].tolist()
    assert scores.direct[0, 1, 2] == pytest.approx(bad - good, rel=2e-3)
    if architecture == "lfm2":
        assert not scores.direct[:, ::2].any() and not scores.attribution[:, ::2].any()


@pytest.mark.parametrize("name", [*tiny.EVERY_MODEL, "bridge-granite"])
def test_attribution_is_the_slope_of_real_activation_patching(name):
    model, task = tiny.model(name), tiny.task(4)
    heads = [(layer, head) for layer in range(3) for head in range(4)]
    slopes = (
        patched_margins(model, task, heads, 0.004) + patched_margins(model, task, heads, -0.004)
    ) / 2
    attribution = nl.head_scores(model, task).attribution.reshape(slopes.shape)
    np.testing.assert_allclose(attribution, slopes, atol=0.02 * np.abs(slopes).max() + 2e-4)


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_the_direct_push_goes_through_the_final_norm_with_its_scale_frozen(kind, architecture):
    model, task = tiny.model(f"{kind}-{architecture}"), tiny.task(4)
    z = answer_activations(model, task, "blocks.{}.attn.hook_z")
    final = answer_activations(model, task, "blocks.{}.hook_resid_post")[:, -1]
    outputs = torch.einsum("blhd,lhdm->blhm", z, model.W_O)
    if architecture == "gpt2":
        outputs, final = (x - x.mean(-1, keepdim=True) for x in (outputs, final))
    gain = model.ln_final.w if kind == "hooked" else model.ln_final.weight
    bad, good = model.W_U.T[list(task.tokenized(model).objective.candidates)]
    towards_good = (outputs * gain) @ (good - bad) / final.square().mean(-1).sqrt()[:, None, None]
    expected = towards_good.detach().numpy() * (2 * task.targets - 1)[:, None, None]
    np.testing.assert_allclose(nl.head_scores(model, task).direct, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_on_gpt2_attribution_ranks_heads_as_real_activation_patching_does(gpt2):
    task = nl.load_task("sentiment", max_text_tokens=10).balanced(6)
    heads = [(layer, head) for layer in range(12) for head in range(12)]
    by_layer = [patched_margins(gpt2, task, heads[i : i + 72]) for i in (0, 72)]
    attribution = nl.head_scores(gpt2, task).mean_attribution.ravel()
    correlation = spearmanr(attribution, np.hstack(by_layer).mean(0)).statistic
    print(f"Spearman correlation over 144 heads: {correlation:.4f}")
    assert correlation > 0.95
