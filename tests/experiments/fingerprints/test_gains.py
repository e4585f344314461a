"""The correction topology, against plain hooked passes, scikit-learn and a planted circuit."""

import numpy as np
import planted
import pytest
import tiny
import torch
from sklearn.metrics import roc_auc_score

import noir_lens as nl
from noir_lens.experiments.fingerprints import correction_topology
from noir_lens.experiments.fingerprints.gains import head_edits, head_gains, logit_slopes


def steered_by_hand(model, task, layer, vectors):
    """Label logits from an ordinary call on each prompt, with its vector added after `layer`."""
    rows = []
    for row, vector in enumerate(vectors):

        def add(stream, hook, vector=vector):
            stream[:, -1] += vector
            return stream

        hooks = [(f"blocks.{layer}.hook_resid_post", add)]
        rows.append(tiny.label_logits(model, task[row], fwd_hooks=hooks))
    return torch.cat(rows).numpy()


def auroc_within(folds, logits, targets):
    margins = logits[:, 1] - logits[:, 0]
    return np.mean([roc_auc_score(targets[folds == f], margins[folds == f]) for f in set(folds)])


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_a_gain_is_what_a_real_intervention_gains_over_the_bias_control(name):
    model, task = tiny.model(name), tiny.task(30)
    recording = nl.record(model, task)
    gains, slopes = head_gains(recording, 5.0), logit_slopes(recording)
    layer, head = np.unravel_index(np.abs(gains).argmax(), gains.shape)
    vectors = head_edits(recording, int(layer), slopes[layer], 5.0)[head].stream[layer + 1]

    plain = tiny.label_logits(model, task).numpy()
    control = auroc_within(recording.folds, plain - plain.mean(0), task.targets)
    steered = steered_by_hand(model, task, layer, vectors)
    expected = auroc_within(recording.folds, steered, task.targets) - control
    assert abs(expected) > 0.02
    assert gains[layer, head] == pytest.approx(expected)


def test_a_vector_is_the_other_folds_class_difference_within_what_the_head_can_write():
    model, task, layer, head = tiny.model(), tiny.task(30), 1, 2
    recording = nl.record(model, task)
    edit = head_edits(recording, layer, logit_slopes(recording)[layer], 5.0)[head]
    streams, writes = recording.trace.resid[:, layer], model.blocks[layer].attn.W_O[head].detach()
    size = 0.5 * np.median(streams.norm(dim=-1))
    for row, vector in enumerate(edit.stream[layer + 1]):
        others = recording.folds != recording.folds[row]
        bad, good = (streams[others & (task.targets == label)].mean(0) for label in (0, 1))
        expected = torch.linalg.lstsq(writes.T, good - bad).solution @ writes
        assert abs(torch.cosine_similarity(vector, expected, 0)) == pytest.approx(1, abs=1e-4)
        assert vector.norm() == pytest.approx(size, rel=1e-4)


@pytest.mark.parametrize("classes", [("bad", "good"), ("bad", "good", "mixed")])
def test_the_gradients_forecast_what_a_small_real_intervention_does(classes):
    model, task = tiny.model("bridge-llama"), tiny.task(6, classes)
    slopes, plain = logit_slopes(nl.record(model, task)), tiny.label_logits(model, task).numpy()
    nudge = torch.linspace(-0.003, 0.003, 32)
    for layer in range(3):
        change = steered_by_hand(model, task, layer, [nudge] * len(task)) - plain
        leads = change - change[:, :1]
        assert np.abs((slopes[layer] @ nudge).numpy() - leads).max() < 0.05 * np.abs(leads).max()


def test_the_sign_that_the_gradients_choose_really_gains_more_than_the_other():
    model, task = tiny.model(), tiny.task(60)
    recording, advantages = nl.record(model, task), []
    for layer, slopes in enumerate(logit_slopes(recording)):
        chosen, opposite = (
            [
                auroc_within(recording.folds, logits, task.targets)
                for logits in recording.what_if(head_edits(recording, layer, sign * slopes, 5.0))
            ]
            for sign in (1, -1)
        )
        advantages += list(np.subtract(chosen, opposite))
    assert np.mean(advantages) > 0.02


def test_labels_drawn_at_random_gain_nothing():
    model, task, means = tiny.model(), tiny.task(40), []
    for seed in range(12):
        shuffled = task.replace(labels=np.random.default_rng(seed).permutation(task.labels))
        means.append(head_gains(nl.record(model, shuffled), 10.0).mean())
    assert abs(np.mean(means)) < 2.5 * np.std(means) / len(means) ** 0.5


def test_curing_a_bias_is_no_gain_but_the_planted_head_is_found():
    model, task = planted.model(), tiny.task(40)
    found, place = correction_topology(model, task), (planted.LAYER, planted.HEAD)
    assert nl.discover(model, task).train_accuracy > nl.evaluate(model, task).accuracy + 0.3
    assert found.control_auroc == 1
    assert found.gain.max() <= 0
    assert np.unravel_index(np.abs(found.attribution).argmax(), found.gain.shape) == place
    assert found.reads[place] == 1
    assert not found.reads[-1].any()


def test_a_recording_of_another_task_is_refused():
    model = tiny.model()
    with pytest.raises(nl.NoirLensError, match="record again"):
        correction_topology(model, tiny.task(10), recording=nl.record(model, tiny.task(12)))
