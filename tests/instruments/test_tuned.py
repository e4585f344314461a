import functools

import numpy as np
import pytest
import tiny
import torch
from devices import DEVICE

import noir_lens as nl

TEXTS = tiny.task(400).texts


@functools.cache
def fitted(name="bridge-gpt2"):
    model = tiny.model(name)
    return model, nl.fit_lens(model, [" ".join(TEXTS[:300])], max_tokens=2500)


def divergences(logits):
    each = logits.log_softmax(-1)
    return (each[-1].exp() * (each[-1] - each)).sum(-1).mean(-1).numpy()


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_it_ends_in_the_models_own_logits_and_forecasts_them_better_than_the_logit_lens(name):
    model, lens = fitted(name)
    tokens = model.tokenizer.encode(" ".join(TEXTS[300:315]), add_special_tokens=False)
    own, cache = model.run_with_cache(torch.tensor([tokens], device=DEVICE))
    streams = torch.cat([cache[f"blocks.{n}.hook_resid_post"] for n in range(3)]).detach().cpu()
    logits = lens.logits(model, tokens)
    np.testing.assert_allclose(logits[-1], own[0].detach().cpu(), atol=1e-4)
    with torch.no_grad():
        plain = divergences(nl.model.as_network(model).logits(streams))
    assert (divergences(logits)[:-1] < 0.7 * plain[:-1]).all()
    assert 0.5 < lens.kl.mean() / divergences(logits).mean() < 2


def test_chronometry_reads_a_task_and_a_prompt_through_a_saved_lens(tmp_path):
    (model, lens), task = fitted(), tiny.task(3)
    lens = nl.load(lens.save(tmp_path / "lens.safetensors"))
    ids = [tiny.token(model, label) for label in task.classes]
    expected = torch.stack([lens.logits(model, x)[:, -1, ids] for x in task.tokens(model)])
    curve = nl.chronometry(model, task, lens=lens)
    np.testing.assert_allclose(curve.logits, expected, atol=1e-4)
    prompt = tiny.TEMPLATE.format(text=task.texts[0])
    alone = nl.chronometry(model, prompt, labels=task.classes, lens=lens)
    np.testing.assert_allclose(alone.logits, expected[:1], atol=1e-4)
    assert "tuned lens" in repr(curve) and lens.plot().data


@pytest.mark.skipif("hooked" not in tiny.KINDS, reason="only HookedTransformer folds its weights")
def test_it_reads_the_same_once_transformer_lens_has_processed_the_weights():
    (model, lens), folded = fitted("hooked-gpt2"), tiny.model("hooked-gpt2")
    folded.process_weights_()
    ours, theirs = (lens.logits(x, [5, 300, 310]).log_softmax(-1) for x in (model, folded))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_without_texts_it_is_fitted_on_the_models_own_samples_and_repeats():
    first, second = (nl.fit_lens(fitted()[0], max_tokens=2200) for _ in range(2))
    assert torch.equal(first.weights, second.weights)
    assert first.kl.mean() < first.logit_lens_kl.mean()


def test_too_little_text_and_another_models_lens_are_refused():
    model, lens = fitted()
    with pytest.raises(nl.NoirLensError, match="too few"):
        nl.fit_lens(model, TEXTS[:20])
    with pytest.raises(nl.NoirLensError, match="other weights"):
        nl.chronometry(tiny.model(seed=1), tiny.task(4), lens=lens)
