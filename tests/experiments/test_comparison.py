from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny
from sklearn.metrics import roc_auc_score

import noir_lens as nl
from noir_lens.engine import passes
from noir_lens.experiments import paper
from noir_lens.experiments.verdicts import Comparison
from noir_lens.methods.deep_noir import DeepNoir
from noir_lens.steering.evaluation import Evaluation

ROWS = ("unsteered", "bias", "random", "deep-noir", "relay", "reader", "probe", "tf-idf")


@pytest.fixture(scope="module")
def learnable():
    return nl.compare(tiny.model(), tiny.task(300), train_size=60, folds=2)


def made_up(scores, size=400, recommended="relay"):
    """A comparison in which each row gets the first so many examples of each class right."""
    targets, place = np.arange(size) % 2, np.arange(size) // 2
    scores = dict.fromkeys(ROWS, 0.5) | {"deep-noir": 0.7, "relay": 0.7} | scores
    shared = {"classes": ("a", "b"), "targets": targets, "class_shares": np.full(2, 0.5)}
    evaluations = {
        row: (Evaluation(logits=np.eye(2)[targets ^ (place >= score * size / 2)], **shared),)
        for row, score in scores.items()
    }
    methods = {"deep-noir": (), "relay": ()}
    return Comparison(evaluations=evaluations, discoveries=methods, recommended=recommended)


def test_where_a_bias_is_all_that_is_wrong_the_verdict_says_so():
    result = nl.compare(planted.model(), tiny.task(130), train_size=30)
    assert result.accuracy("unsteered") == 0.5 and result.accuracy("deep-noir") > 0.95
    assert result.verdict.count("does not beat the bias control") == 2


def test_where_only_the_heads_know_the_relay_beats_the_controls_and_is_recommended(learnable):
    result = learnable
    table = result.to_frame().set_index("method")
    assert tuple(table.index) == ROWS and result.recommended == "relay"
    assert (
        table.loc["relay", "p_vs_bias"] < 0.01
        and table.loc["relay", "low"] > table.loc["bias", "high"]
    )
    first, second = (
        set(found.steering.origin.train_digests) for found in result.discoveries["relay"]
    )
    assert not first & second and len(result.targets) == 180


def test_with_shuffled_labels_every_row_is_at_chance_and_nothing_is_found():
    task = tiny.task(450)
    shuffled = task.replace(labels=np.random.default_rng(0).permutation(task.labels))
    result = nl.compare(tiny.model(), shuffled)
    assert result.verdict.startswith("Nothing was found")
    assert all(result.accuracy(row) == pytest.approx(0.5, abs=0.08) for row in ROWS)


def test_every_row_matches_its_own_plain_passes_and_the_data_is_read_once(monkeypatch):
    model, (train, held_out) = tiny.model(), tiny.task(50).split(30)
    nl.evaluate(model, tiny.task(50))  # the once-per-model check is out of the way
    read, record = [], passes.record_packed
    monkeypatch.setattr(passes, "record_packed", lambda *a: read.extend(a[1].tokens) or record(*a))
    result = nl.compare(model, train, held_out)
    assert all(read.count(tokens) == 1 for tokens in tiny.task(50).tokens(model))
    for method, (found,) in result.discoveries.items():
        with found.steering.apply(model):
            expected = tiny.label_logits(model, held_out)
        np.testing.assert_allclose(result.evaluations[method][0].logits, expected, atol=1e-4)
    debiased = tiny.label_logits(model, held_out) - tiny.label_logits(model, train).mean(0)
    np.testing.assert_allclose(
        np.diff(result.evaluations["bias"][0].logits), np.diff(debiased), atol=1e-4
    )


def test_held_out_labels_choose_nothing():
    model, (train, held_out) = tiny.model(), tiny.task(60).split(30)
    flipped = held_out.replace(labels=[held_out.classes[1 - k] for k in held_out.targets])
    right, wrong = nl.compare(model, train, held_out), nl.compare(model, train, flipped)
    assert right.recommended == wrong.recommended
    assert all(right.accuracy(row) == pytest.approx(1 - wrong.accuracy(row)) for row in ROWS)


def test_train_texts_are_taken_out_of_the_held_out_data():
    model, task = tiny.model(), tiny.task(30)
    assert len(nl.compare(model, task[:20], task, methods="repe").targets) == 10
    with pytest.raises(nl.NoirLensError, match="not train texts"):
        nl.compare(model, task, task, methods="repe")


def test_cross_validation_scores_every_row_unseen_and_then_fits_on_all():
    model, task = tiny.model(), tiny.task(90)
    result = nl.cross_validate(model, task, folds=3)
    assert (result.targets == task.targets).all() and result.accuracy("relay") > 0.75
    assert result.evaluations["relay"][0].held_out
    assert result.evaluations["unsteered"][0].predictions == nl.evaluate(model, task).predictions
    assert len(result.discoveries["relay"][0].steering.origin.train_digests) == 90


def test_a_rare_class_does_not_throw_the_other_held_out_examples_away():
    task = tiny.task(200)
    result = nl.compare(
        tiny.model(),
        task[(task.targets == 0) | (np.arange(200) < 26)],
        train_size=20,
        methods="repe",
    )
    assert np.bincount(result.targets).tolist() == [90, 3] and "too few held-out" in result.verdict


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ({"unsteered": 0.92}, "Deep Noir scores 70.0%, which is worse than no steering"),
        ({"bias": 0.85}, "a shift of the label logits does better"),
        ({"bias": 0.69, "unsteered": 0.69}, "which is no clear gain over no steering."),
        ({}, "The relay scores 70.0% and beats the bias control"),
    ],
)
def test_the_verdict_tells_better_from_worse_from_unclear(scores, words):
    assert words in made_up(scores).verdict


@pytest.mark.parametrize(
    ("scores", "recommended", "advice"),
    [
        ({}, "relay", "Recommended, from the train examples alone: the relay."),
        ({"deep-noir": 0.5, "relay": 0.5}, "relay", "No steering is recommended: the train"),
        ({"unsteered": 0.92}, "relay", "No steering is recommended: the train"),
        ({"deep-noir": 0.5, "relay": 0.5}, "unsteered", "No steering is recommended."),
        ({"deep-noir": 0.5}, "unsteered", "the scores favour the relay."),
    ],
)
def test_the_recommendation_never_contradicts_the_verdict(scores, recommended, advice):
    result = made_up(scores, recommended=recommended)
    assert advice in result.recommendation
    assert recommended == "unsteered" or "Nothing was found" not in result.verdict


def test_a_mistyped_row_is_refused_with_the_real_ones():
    result = made_up({})
    with pytest.raises(nl.NoirLensError, match="'deep-noir'"):
        result.p_value("deep_noir")


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 50])
def test_on_shuffled_labels_a_steering_is_seldom_recommended(size):
    model, recommended = tiny.model(), []
    for seed in range(60):
        task = tiny.task(size + 4, seed=seed)
        shuffled = task.replace(labels=np.random.default_rng(seed).permutation(task.labels))
        recommended.append(nl.compare(model, shuffled, train_size=size, seed=seed).recommended)
    print(f"{60 - recommended.count('unsteered')} of 60 runs recommend a steering.")
    assert recommended.count("unsteered") >= 54


def test_what_is_called_cross_validated_is_a_whole_fit_without_each_fold():
    model, (train, held_out) = tiny.model(), tiny.task(30).split(20)
    result, folds = nl.compare(model, train, held_out), nl.record(model, train).folds
    (found,) = result.discoveries["deep-noir"]
    for fold in (0, 3):
        refitted = nl.discover(model, train[folds != fold])
        expected = nl.evaluate(model, train[folds == fold], refitted).logits
        np.testing.assert_allclose(found.out_of_fold.logits[folds == fold], expected, atol=1e-3)
    assert "cross-validated (95% interval" in found.summary()
    for method in ("deep-noir", "relay"):
        alone = nl.discover(model, train, method=method).summary()
        assert "train accuracy" in alone and "cross-validated" not in alone


@pytest.mark.slow
def test_a_fit_at_all_positions_is_repeated_only_if_no_other_method_is_proven():
    model, (train, held_out) = planted.model(), tiny.task(30).split(24)
    everywhere = DeepNoir(positions="all", layers=[planted.LAYER], head_counts=[1])
    beside = nl.compare(model, train, held_out, methods=[everywhere, "relay"])
    assert beside.recommended == "relay" and not beside.discoveries["deep-noir"][0].out_of_fold
    assert nl.compare(model, train, held_out, methods=everywhere).recommended == "deep-noir"


def test_after_cross_validation_the_auroc_is_taken_within_each_fold():
    result = nl.cross_validate(tiny.model(), tiny.task(36), folds=3, methods="deep-noir")
    (scored,) = result.evaluations["deep-noir"]
    margins, folds = np.diff(scored.logits)[:, 0], scored.folds
    within = [roc_auc_score(scored.targets[folds == f], margins[folds == f]) for f in range(3)]
    assert scored.auroc == pytest.approx(np.mean(within))
    assert replace(scored, logits=scored.logits + np.outer(folds, [0, 9])).auroc == scored.auroc


def test_the_random_control_is_the_spread_of_many_directions_with_both_signs():
    model, (train, held_out) = planted.model(), tiny.task(60).split(20)
    result = nl.compare(model, train, held_out, methods="deep-noir")
    draws, row = result.evaluations["random"], result.to_frame().set_index("method").loc["random"]
    shifts = np.array(
        [np.diff(one.logits - result.evaluations["unsteered"][0].logits).mean() for one in draws]
    )
    assert len(set(shifts)) == 16 and np.corrcoef(shifts[::2], shifts[1::2])[0, 1] < -0.9
    assert all(row["low"] <= one.balanced_accuracy <= row["high"] for one in draws)
    assert row["auroc"] == pytest.approx(np.mean([one.auroc for one in draws]))


def test_the_relays_own_probe_is_a_row_and_the_other_controls_learn(learnable):
    assert learnable.accuracy("reader") == pytest.approx(learnable.accuracy("relay"), abs=0.04)
    assert learnable.accuracy("tf-idf") > 0.95 > 0.6 > learnable.accuracy("unsteered")
    decodable = nl.compare(planted.model(), tiny.task(90), train_size=30, methods="relay")
    assert decodable.accuracy("probe") > 0.9


def test_copies_of_held_out_rows_make_no_result_surer():
    model, (train, held_out) = planted.model(), tiny.task(30).split(20)
    repeated = held_out[np.tile(np.arange(10), 20)]
    once, many = (nl.compare(model, train, task, methods="relay") for task in (held_out, repeated))
    assert len(many.evaluations["relay"][0].predictions) == 200
    columns = ["balanced_accuracy", "low", "high", "p_vs_unsteered"]
    np.testing.assert_allclose(many.to_frame()[columns], once.to_frame()[columns])
    assert many.verdict == once.verdict


@pytest.mark.parametrize(
    ("variants", "options"),
    [
        (["{}", "{}.", "{}!", "{}!!", "{}..."], {}),
        (["{}", "RT {}", "{} lol", "1) {} x", "{}ok"], {}),
        (
            [f"{{}} {word} the end of the story was a film" for word in "abcde"],
            {"max_text_tokens": 8},
        ),
    ],
)
def test_near_copies_with_random_labels_are_no_way_to_learn_them(variants, options):
    sentences = [text for text in tiny.task(90).texts if len(text) > 45][:30]
    labels = np.random.default_rng(0).permutation(["bad", "good"] * 15).repeat(5)
    texts = [variant.format(sentence) for sentence in sentences for variant in variants]
    task = nl.Task(texts, labels.tolist(), template=tiny.TEMPLATE, **options)
    with pytest.raises(nl.NoirLensError, match="15 distinct texts"):
        task.split(50)
    model, (train, rest) = tiny.model(), task.split(20)
    assert len(rest) == 10
    result = nl.compare(model, train, task, methods="relay")
    assert len(result.targets) == 10 and result.verdict.startswith("Nothing was found")
    assert nl.evaluate(model, task, result.discoveries["relay"][0]).n_seen == 20


def test_texts_that_are_cut_to_one_prompt_are_not_held_out():
    model, task = tiny.model(), tiny.task(12, max_text_tokens=4)
    train = task.replace(
        texts=[
            f"{text} and the {word}"
            for text, word in zip(task.texts, tiny.FILLER * 2, strict=False)
        ]
    )
    other = train.replace(
        texts=[" ".join([*text.split()[:2], "7 8 9", *text.split()[2:]]) for text in train.texts]
    )
    assert other.tokens(model) == train.tokens(model)
    assert nl.evaluate(model, other, nl.discover(model, train, method="relay")).n_seen == 12
    with pytest.raises(nl.NoirLensError, match="not train texts"):
        nl.compare(model, train, other, methods="relay")


def test_every_summary_of_an_accuracy_says_when_the_model_seldom_answers_a_label(learnable):
    model, task, sizes = tiny.model(), tiny.task(30), {"train_size": 10, "max_held_out": 6}
    (found, _), (scored, _) = learnable.discoveries["relay"], learnable.evaluations["unsteered"]
    others = [
        nl.audit(model, task, scales=[], methods="relay", **sizes),
        paper.ablate(model, task, variants=["repe"], **sizes),
        found.explore(model, task),
    ]
    assert scored.top_is_label < 0.1
    assert all("Left to itself" in repr(one) for one in (learnable, found, scored, *others))
    assert "Left to itself" not in repr(replace(scored, top_is_label=0.95))


def test_a_vector_from_elsewhere_meets_the_controls_and_is_not_called_held_out():
    model, (train, rest) = planted.model(), tiny.task(80).split(20)
    vector = -1.0 * np.eye(model.cfg.d_model)[planted.ANSWER]
    mine = nl.Steering.from_vector(model, vector, layer=3)
    earlier = nl.discover(model, rest[:10], method="relay")
    result = nl.compare(
        model, train, rest, methods="relay", steerings={"mine": mine, "old": earlier}
    )
    (scored,) = result.evaluations["mine"]
    np.testing.assert_allclose(scored.logits, nl.evaluate(model, rest[10:], mine).logits, atol=1e-4)
    assert not scored.held_out and result.evaluations["old"][0].held_out
    assert "of mine are not known" in result.verdict and "of old" not in result.verdict
    for steerings, complaint in [({"bias": mine}, "rename"), ({"x": earlier}, "another prompt")]:
        with pytest.raises(nl.NoirLensError, match=complaint):
            nl.compare(model, train.replace(template="{text}:"), steerings=steerings, train_size=8)
