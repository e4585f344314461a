import numpy as np
import planted
import pytest
import tiny
import torch
from scipy.stats import entropy

import noir_lens as nl


@pytest.fixture(scope="module")
def fitted():
    model, (train, held_out) = tiny.model(), tiny.task(240).split(40)
    return model, train, held_out, nl.discover(model, train, method="relay").steering


def test_always_answering_the_majority_label_is_reported_as_chance():
    task = tiny.task(180)
    score = nl.evaluate(planted.model(), task[(task.targets == 1) | (np.arange(180) < 20)])
    assert (score.accuracy, score.balanced_accuracy) == (0.9, 0.5)
    assert score.confusion.to_numpy().tolist() == [[0, 10], [0, 90]]


def test_precision_is_at_the_class_shares_of_the_whole_data(fitted):
    model, _, held_out, steering = fitted
    skewed = held_out[(held_out.targets == 0) | (np.arange(200) < 50)]
    whole = nl.Task(skewed.texts, skewed.labels)
    score = nl.evaluate(model, whole.balanced(40), steering)
    (_, false_alarms), (_, hits) = score.confusion.to_numpy()
    rare = whole.labels.count("good") / len(whole)
    assert score.precision["good"] == pytest.approx(
        hits * rare / (hits * rare + false_alarms * (1 - rare))
    )


def test_a_score_on_train_examples_is_never_called_held_out(fitted):
    model, train, held_out, steering = fitted
    shouted = train.replace(texts=[text.upper() for text in train.texts])
    for task in (train, shouted):
        score = nl.evaluate(model, task, steering)
        assert (
            not score.held_out
            and "held-out" not in repr(score)
            and "40 of them train" in repr(score)
        )
    assert "200 held-out" in repr(nl.evaluate(model, held_out, steering))


def test_the_measures_over_the_vocabulary_match_plain_passes(fitted):
    model, _, held_out, steering = fitted
    task, ids = held_out[:6], steering.label_ids(model.tokenizer)

    def distributions():
        logits = torch.stack([model(torch.tensor([t]))[0, -1] for t in task.tokens(model)])
        return logits.detach().softmax(-1).numpy()

    plain = distributions()
    with steering.apply(model):
        steered = distributions()
    score = nl.evaluate(model, task, steering)
    kl = entropy(np.delete(plain, ids, 1), np.delete(steered, ids, 1), axis=1)
    assert score.kl == pytest.approx(kl.mean(), rel=1e-3)
    assert score.answer_mass == pytest.approx(steered[:, ids].sum(1).mean(), rel=1e-3)
    assert score.top_is_label == pytest.approx(np.isin(steered.argmax(1), ids).mean())
    assert score.unrelated_kl > 0 and nl.evaluate(model, task).unrelated_kl == 0


def test_a_task_without_a_template_takes_the_steerings(fitted):
    model, _, held_out, steering = fitted
    bare = nl.Task(held_out.texts[:8], held_out.labels[:8])
    expected = nl.evaluate(model, held_out[:8], steering).logits
    np.testing.assert_array_equal(nl.evaluate(model, bare, steering).logits, expected)
    with pytest.raises(nl.NoirLensError, match="rename the labels"):
        nl.evaluate(model, nl.Task(["a", "b"], ["ham", "spam"]), steering)


def test_predictions_are_the_models_answers_with_calibrated_probabilities():
    model, (train, held_out) = tiny.model(), tiny.task(400).split(120)
    steering = nl.discover(model, train, method="relay").steering
    table, score = (
        nl.predict(model, held_out.texts, steering),
        nl.evaluate(model, held_out, steering),
    )
    assert table["label"].tolist() == score.predictions and table["text"].tolist() == list(
        held_out.texts
    )
    assert table[["p_bad", "p_good"]].max(axis=1).mean() == pytest.approx(score.accuracy, abs=0.05)
    rare = nl.predict(model, held_out.texts, steering, class_shares={"bad": 0.9, "good": 0.1})
    np.testing.assert_allclose(rare.p_good / rare.p_bad, table.p_good / table.p_bad / 9)


def test_inside_apply_train_examples_are_still_known_and_nothing_is_steered_twice(fitted):
    model, train, _, steering = fitted
    with steering.apply(model):
        assert nl.evaluate(model, train[:4]).n_seen == 4
        with pytest.raises(nl.NoirLensError, match="count twice"):
            nl.evaluate(model, train[:4], steering)
    assert nl.evaluate(model, train[:4]).held_out


def test_under_another_prompt_format_the_score_is_still_the_models_and_a_notice_says_so(
    fitted, caplog
):
    model, _, held_out, steering = fitted
    task = held_out[:6].replace(
        template="the film {text}\nthe plot was very\nAnswer:", prepend_bos=False
    )
    with steering.apply(model):
        expected = tiny.label_logits(model, task)
    np.testing.assert_allclose(nl.evaluate(model, task, steering).logits, expected, atol=1e-4)
    assert "'template', 'prepend_bos' is not what the steering was fitted with" in caplog.text


def test_a_model_that_computes_nans_gets_no_score():
    model = tiny.model()
    model.unembed.b_U.data.fill_(torch.nan)
    with pytest.raises(nl.NoirLensError, match="NaNs"):
        nl.evaluate(model, tiny.task(4))


@pytest.mark.parametrize(("given", "n_cut"), [(None, 20), (511, 0), (512, 0)])
def test_a_text_limit_is_the_steerings_only_if_the_task_gives_none(given, n_cut):
    model = tiny.model()
    found = nl.discover(model, tiny.task(20, max_text_tokens=3), method="relay")
    assert nl.evaluate(model, tiny.task(20, seed=1, max_text_tokens=given), found).n_cut == n_cut


def test_class_shares_follow_their_labels_into_the_steerings_order(fitted):
    model, _, held_out, steering = fitted
    skewed = held_out[(held_out.targets == 0) | (np.arange(200) < 50)]
    whole = nl.Task(skewed.texts, skewed.labels, classes=("good", "bad"))
    score = nl.evaluate(model, whole.balanced(20), steering)
    assert score.classes == ("bad", "good")
    assert score.class_shares[1] == whole.labels.count("good") / len(whole) < 0.3
