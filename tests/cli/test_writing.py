import json
from pathlib import Path

import noir_lens as nl


def test_contrast_then_generate(run, model_folder):
    Path("good.txt").write_text("the film was great, and fine\na lovely cast\nsuperb, warm\n")
    Path("bad.txt").write_text("the film was awful, and dull\na poor cast\nweak, grim\n")
    status, out, _ = run("contrast", "good.txt", "bad.txt", "--model", model_folder, "--json")
    assert not status
    found = nl.load(saved := json.loads(out)["files"]["contrast"])
    sides = [Path(name).read_text().splitlines() for name in ("good.txt", "bad.txt")]
    expected = nl.contrast(model := nl.load_model(model_folder), *sides)
    assert found.steering.vector.equal(expected.steering.vector)

    status, out, _ = run("generate", saved, "the film", "--scale", -2, "--max-new-tokens", 4)
    (text,) = expected.generate(model, ["the film"], scale=-2, max_new_tokens=4)
    assert not status and out == f"the film\n    -2  {text!r}\n"


def test_the_sides_can_be_labels_of_a_table(run, model_folder):
    options = ["--data", "reviews.csv", "--model", model_folder, "--max-texts", 5]
    assert "use one of 'bad', 'good'" in run("contrast", "good", "worse", *options)[0]
    status, out, err = run("contrast", "good", "bad", *options)
    assert not status and "The 8 train texts" in out and "at most 5" in err
