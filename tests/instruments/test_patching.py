"""Patching and attribution, against TransformerLens's own functions and plain hooked passes."""

from functools import partial
from itertools import product

import numpy as np
import planted
import pytest
import tiny
import torch
from devices import DEVICE
from transformer_lens import patching as theirs

import noir_lens as nl
from noir_lens.engine import packing

POINTS = {"heads": "attn.hook_z", "queries": "attn.hook_q", "keys": "attn.hook_k"}
POINTS |= {"values": "attn.hook_v", "mlps": "hook_mlp_out", "stream": "hook_resid_pre"}
PUBLISHED_CIRCUIT = {
    *[(0, 1), (0, 10), (3, 0), (2, 2), (4, 11), (5, 5), (5, 8), (5, 9), (6, 9), (7, 3), (7, 9)],
    *[(8, 6), (8, 10), (9, 9), (9, 6), (10, 0), (10, 7), (11, 10), (9, 0), (9, 7), (10, 1)],
    *[(10, 2), (10, 6), (10, 10), (11, 2), (11, 9)],
}


def both_prompts(model, task, row):
    prompts = task.tokenized(model)
    return (torch.tensor([x[row]], device=DEVICE) for x in (prompts.tokens, prompts.corrupted))


def margin(model, task, row, logits):
    answer, rival = (tiny.token(model, words[row]) for words in (task.answers, task.rivals))
    return logits[0, -1, answer] - logits[0, -1, rival]


@torch.no_grad()
def by_transformer_lens(function, model, task, row, direction="noise"):
    recipient, donor = list(both_prompts(model, task, row))[:: 1 if direction == "noise" else -1]
    metric = partial(margin, model, task, row)
    return (
        function(model, recipient, model.run_with_cache(donor)[1], metric)
        - metric(model(recipient))
    ).cpu()


@torch.no_grad()
def by_hooks(model, task, row, replacements):
    """The change of the margin when `[index]` of each named activation is the corrupted run's."""
    clean, corrupted = both_prompts(model, task, row)
    cache = model.run_with_cache(corrupted)[1]

    def swap(name, index, activation, hook):
        activation = activation.clone()
        activation[0][index] = cache[name][0][index]
        return activation

    hooks = [(name, partial(swap, name, index)) for name, index in replacements]
    logits = model.run_with_hooks(clean, fwd_hooks=hooks)
    return float(margin(model, task, row, logits) - margin(model, task, row, model(clean)))


@pytest.mark.parametrize("name", tiny.EVERY_MODEL)
def test_patching_heads_and_the_stream_equals_transformer_lens(name, monkeypatch):
    monkeypatch.setitem(packing._TOKENS_PER_BATCH, "cpu", 48)  # several batches, and chunks of jobs
    model, task = tiny.model(name), tiny.completions(3)
    heads, stream = nl.patch(model, task), nl.patch(model, task, at="stream", by_position=True)
    expected = by_transformer_lens(theirs.get_act_patch_attn_head_out_all_pos, model, task, 1)
    assert expected.abs().max() > 1e-3
    np.testing.assert_allclose(heads.effects[1], expected, atol=3e-5)
    expected = by_transformer_lens(theirs.get_act_patch_resid_pre, model, task, 0)
    np.testing.assert_allclose(stream.effects[0, :, 2:], expected, atol=3e-5)
    assert np.isnan(stream.effects[0, :, :2]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.EVERY_MODEL)
def test_every_site_equals_transformer_lens_on_every_example(name):
    model, task = tiny.model(name), tiny.completions(2, seed=1)
    for at, by_position, function in [
        ("heads", False, theirs.get_act_patch_attn_head_out_all_pos),
        ("queries", False, theirs.get_act_patch_attn_head_q_all_pos),
        ("keys", False, theirs.get_act_patch_attn_head_k_all_pos),
        ("values", False, theirs.get_act_patch_attn_head_v_all_pos),
        ("mlps", True, theirs.get_act_patch_mlp_out),
    ]:
        ours = nl.patch(model, task, at=at, by_position=by_position, direction="denoise").effects
        for row in range(len(task)):
            expected = by_transformer_lens(function, model, task, row, "denoise")
            assert expected.abs().max() > 1e-4
            np.testing.assert_allclose(
                ours[row, :, -expected.shape[1] :], expected, atol=3e-5, err_msg=at
            )


@pytest.mark.parametrize(
    ("name", "at"),
    [
        *product([tiny.SOME_MODELS[-1], "bridge-neox"], POINTS),
        *product(["bridge-bloom"], ["heads", "stream"]),  # its ALiBi takes the plain engine
    ],
)
def test_each_site_by_position_equals_a_hooked_pass(name, at):
    model, task = tiny.model(name), tiny.completions(2)
    effects = nl.patch(model, task, at=at, by_position=True).effects[1]
    layer, *head, position = np.unravel_index(np.abs(effects[1:]).argmax(), effects[1:].shape)
    expected = by_hooks(model, task, 1, [(f"blocks.{layer + 1}.{POINTS[at]}", (position, *head))])
    assert effects[layer + 1, *head, position] == pytest.approx(expected, abs=3e-5) != 0


def test_heads_together_mlps_and_the_stream_at_the_answer_equal_hooked_passes():
    model, task, every = tiny.model(), tiny.completions(2), slice(None)
    together = nl.patch(model, task, heads=[(2, 1), (0, 3), (0, 1)])
    places = [("blocks.0.attn.hook_z", (every, [1, 3])), ("blocks.2.attn.hook_z", (every, 1))]
    assert together.effects == pytest.approx(
        [by_hooks(model, task, row, places) for row in (0, 1)], abs=3e-5
    )
    for at, where in (("mlps", every), ("stream", -1)):
        expected = [
            by_hooks(model, task, 0, [(f"blocks.{n}.{POINTS[at]}", where)]) for n in range(3)
        ]
        assert nl.patch(model, task, at=at).effects[0] == pytest.approx(expected, abs=3e-5)


@pytest.mark.parametrize("direction", ["noise", "denoise"])
def test_patching_the_embedding_of_the_changed_word_recovers_the_whole_gap(direction):
    result = nl.patch(
        tiny.model(), tiny.completions(1), at="stream", by_position=True, direction=direction
    )
    assert sorted(result.recovered[0]) == pytest.approx(
        [0] * (len(result.tokens) - 1) + [1], abs=1e-3
    )


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
@pytest.mark.parametrize("hooked", [False, True])
def test_attribution_is_the_gradient_times_the_change_at_every_position(name, hooked):
    model, task = tiny.model(name), tiny.completions(3)
    if hooked:  # a user's hook that counts on one whole prompt at a time
        model.add_hook(
            "blocks.0.hook_mlp_out",
            lambda x, hook: x * (torch.arange(x.shape[1], device=x.device) != 3)[:, None],
        )
    scores, (clean, corrupted), seen = nl.head_scores(model, task), both_prompts(model, task, 1), []
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(3)]
    donors = model.run_with_cache(corrupted)[1]
    nudges = [torch.zeros_like(donors[name], requires_grad=True) for name in names]

    def nudged(nudge, z, hook):
        seen.append(z.detach())
        return z + nudge

    hooks = [(name, partial(nudged, nudge)) for name, nudge in zip(names, nudges, strict=True)]
    slopes = torch.autograd.grad(
        margin(model, task, 1, model.run_with_hooks(clean, fwd_hooks=hooks)), nudges
    )
    expected = [
        ((donors[n] - z) * g).sum((0, 1, 3)) for n, z, g in zip(names, seen, slopes, strict=True)
    ]
    np.testing.assert_allclose(scores.attribution[1], torch.stack(expected).cpu(), atol=3e-5)
    np.testing.assert_allclose(
        nl.patch(model, task[1]).attribution[0], scores.attribution[1], atol=3e-5
    )
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("at", ["heads", "values"])
def test_without_corrupted_prompts_a_head_is_ablated_to_its_mean_aligned_on_the_right(
    at, monkeypatch
):
    monkeypatch.setitem(packing._TOKENS_PER_BATCH, "cpu", 64)
    model, task, name = tiny.model(), tiny.task(6), f"blocks.1.{POINTS[at]}"
    prompts = [torch.tensor([tokens], device=DEVICE) for tokens in task.tokens(model)]
    shared = task.tokenized(model).frame[0]
    own = [model.run_with_cache(prompt)[1][name][0, shared:, 2].flip(0) for prompt in prompts]
    aligned = torch.nn.utils.rnn.pad_sequence(own, padding_value=torch.nan)
    mean, last = aligned.nanmean(1), sorted(map(len, own))[-2] - 1
    mean[last:] = aligned[last:].nanmean((0, 1))  # what only the longest has is not its own mean
    mean = mean.flip(0)

    def ablate(activation, hook):
        activation = activation.clone()
        activation[0, shared:, 2] = mean[shared - activation.shape[1] :]
        return activation

    change = tiny.label_logits(model, task, fwd_hooks=[(name, ablate)]) - tiny.label_logits(
        model, task
    )
    expected = change.diff()[:, 0].numpy() * (2 * task.targets - 1)
    result = nl.patch(model, task, at=at)
    np.testing.assert_allclose(result.effects[:, 1, 2], expected, atol=3e-5)
    assert np.isnan(result.recovered).all() and "ablated to the mean" in result.summary()


def test_the_planted_head_is_found_and_is_drawn_as_helping():
    result = nl.patch(planted.model(), tiny.task(12))
    top = result.overview().iloc[0]
    assert (top["layer"], top["head"]) == (planted.LAYER, planted.HEAD) and top["effect"] < 0
    assert result.correlation > 0.99
    assert np.nanmax(drawn := result.plot().data[0].z) == drawn[planted.LAYER, planted.HEAD]


def test_repeated_prompts_move_no_mean_and_shrink_no_error():
    model, task = tiny.model(), tiny.completions(3, corrupted=False)
    for read in (nl.patch, nl.head_scores):
        once, often = (read(model, x).to_frame() for x in (task, task[[0, 1, 2, 0, 0, 0]]))
        np.testing.assert_allclose(often, once, atol=1e-5)


def test_prompts_that_do_not_differ_have_no_effect_anywhere():
    task = tiny.completions(3)
    result = nl.patch(tiny.model(), task.replace(corrupted=task.prompts))
    assert np.abs(result.effects).max() < 1e-5 and result.summary()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by_position": True},
        {"at": "mlps"},
        {"at": "stream", "by_position": True},
        {"heads": [(0, 1), (1, 1)]},
        {"heads": [(0, 1)], "by_position": True, "at": "keys"},
    ],
)
def test_every_shape_of_result_saves_tabulates_and_draws(options, tmp_path):
    result = nl.patch(tiny.model(), tiny.completions(3), **options)
    again = nl.load(result.save(tmp_path / "patch.safetensors"))
    table = again.to_frame()
    np.testing.assert_allclose(table["effect"], np.nanmean(result.effects, 0).ravel(), atol=1e-6)
    assert repr(again) == repr(result) and again.plot().data and again._repr_html_()
    if not options:
        np.testing.assert_allclose(
            table["error"], result.effects.std(0, ddof=1).ravel() / 3**0.5, atol=1e-6
        )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"at": "head"}, "'heads', 'queries'"),
        ({"heads": [(3, 0)]}, r"to \(2, 3\)"),
        ({"heads": []}, "pairs"),
        ({"heads": [(0, 0)], "at": "mlps"}, "has no heads"),
        ({"direction": "denoise"}, "needs corrupted prompts"),
    ],
)
def test_a_mistake_is_refused_in_one_line(options, words):
    with pytest.raises(nl.NoirLensError, match=words):
        nl.patch(tiny.model(), tiny.completions(corrupted=False), **options)


@pytest.mark.slow
def test_gpt2s_largest_effects_are_the_published_circuit_and_equal_transformer_lens(gpt2):
    ioi = nl.load_task("ioi")[:16]
    result = nl.patch(gpt2, ioi)
    largest = {(row.layer, row.head) for row in result.overview().itertuples()}
    print(sorted(largest), len(largest & PUBLISHED_CIRCUIT), result.correlation)
    assert (
        len(largest & PUBLISHED_CIRCUIT) >= 10 and (5, 5) in largest and result.correlation >= 0.98
    )
    expected = by_transformer_lens(theirs.get_act_patch_attn_head_out_all_pos, gpt2, ioi, 5)
    np.testing.assert_allclose(result.effects[5], expected, atol=1e-3)
