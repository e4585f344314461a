"""Completions under the lens, in `evaluate` and in Deep Noir, against plain passes."""

from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny
import torch
from devices import DEVICE

import noir_lens as nl


def log_probabilities(model, tokens):
    """After each layer, at the last position."""
    cache = model.run_with_cache(torch.tensor([tokens], device=DEVICE))[1]
    streams = torch.cat([cache[f"blocks.{n}.hook_resid_post"] for n in range(model.cfg.n_layers)])
    return model.unembed(model.ln_final(streams))[:, -1].log_softmax(-1).detach().cpu()


@pytest.mark.parametrize("rivals", [None, ["awful", ["dull", "poor", "dull"], ["weak"]]])
def test_margins_probabilities_and_ranks_are_those_of_the_whole_vocabulary(rivals):
    model, answers = tiny.model(), [["great", "fine", "warm"], "lovely", ["superb", "fine"]]
    task = tiny.completions(3).replace(answers=answers, rivals=rivals)
    curve, scored = nl.chronometry(model, task), nl.evaluate(model, task)

    def ids(words):
        return sorted({tiny.token(model, word) for word in np.atleast_1d(words)})

    for row, tokens in enumerate(task.tokens(model)):
        every, own = log_probabilities(model, tokens), ids(answers[row])
        others = np.delete(every.numpy(), own, 1).max(1)
        against = every[:, ids(rivals[row])].logsumexp(1).numpy() if rivals else others
        answer = every[:, own].logsumexp(1).numpy()
        np.testing.assert_allclose(curve.margins[row], answer - against, atol=3e-5)
        np.testing.assert_allclose(curve.probabilities[row], np.exp(answer), rtol=1e-3)
        ranks = every.argsort(descending=True).argsort()[:, own].amin(1) + 1
        assert curve.ranks[row].tolist() == ranks.tolist()
    np.testing.assert_allclose(scored.margins, curve.margins[:, -1], atol=3e-5)
    assert scored.accuracy == (curve.margins[:, -1] > 0).mean() and "beats its rival" in repr(
        scored
    )
    assert scored.answer_mass == pytest.approx(curve.probabilities[:, -1].mean(), rel=1e-3)


def as_completions(task):
    prompts = [tiny.TEMPLATE.format(text=text) for text in task.texts]
    rivals = [task.classes[1 - target] for target in task.targets]
    return nl.Completions(prompts, task.labels, rivals=rivals)


def test_the_answer_rises_at_the_planted_layer(tmp_path):
    model, task = planted.model(fault=0.0), as_completions(tiny.task(30))
    curve = nl.load(nl.chronometry(model, task).save(tmp_path / "curve.safetensors"))
    assert curve.crystallization_interval == (planted.LAYER, planted.LAYER)
    assert curve.crystallization_layer == planted.LAYER and curve.plot(curve).data
    np.testing.assert_allclose(
        curve.margins, nl.chronometry(model, tiny.task(30)).margins, atol=1e-4
    )
    assert replace(curve, margins=0 * curve.margins + 5).crystallization_layer == 0


def test_the_direct_effects_of_completions_are_those_of_the_same_labelled_task():
    model, task = tiny.model(), tiny.task(6)
    expected = nl.head_scores(model, task).direct
    np.testing.assert_allclose(
        nl.head_scores(model, as_completions(task)).direct, expected, atol=3e-5
    )


def test_deep_noir_mends_a_fault_that_all_the_completions_share(tmp_path):
    model, reviews = planted.model(), tiny.task(80)
    train, held_out = as_completions(reviews[reviews.targets == 0]).split(20)
    found = nl.load(nl.discover(model, train).save(tmp_path / "found.safetensors"))
    scored = nl.evaluate(model, held_out, found)
    assert nl.evaluate(model, held_out).accuracy == 0 and scored.accuracy == 1 and scored.held_out
    with found.steering.apply(model):
        np.testing.assert_allclose(
            nl.chronometry(model, held_out).margins[:, -1], scored.margins, atol=1e-3
        )
    assert (
        not nl.evaluate(model, train, found).held_out
        and len(found.explore(model, held_out).changes) == 20
    )
    with pytest.raises(nl.NoirLensError, match="no labels or template"):
        nl.predict(model, ["a dull film"], found)


@pytest.mark.parametrize("options", [{"method": "relay"}, {"harden": True}])
def test_what_needs_labels_says_so(options):
    with pytest.raises(nl.NoirLensError, match="completions have no labels"):
        nl.discover(tiny.model(), tiny.completions(8), **options)


def test_one_prompt_needs_no_labels():
    model = tiny.model()
    lens = nl.chronometry(model, "the film was")
    final = model("the film was")[0, -1].detach().cpu()
    assert lens.answer.partition(" #")[0] == model.tokenizer.decode([final.argmax()])
    np.testing.assert_allclose(lens.logits[0, -1], final.topk(3).values, atol=3e-5)
    assert lens.plot().data
