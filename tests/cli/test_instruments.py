import json

import numpy as np
import tiny

import noir_lens as nl

COLUMNS = ["--answer", "answer", "--rival", "rival", "--corrupted", "corrupted"]


def test_the_commands_read_completions_as_the_functions_do(run, model_folder):
    task, model = tiny.completions(4), nl.load_model(model_folder)
    table = task.to_frame()
    table.loc[4] = ["the film", "fine", "dull", "the very film"]
    table.to_csv("pairs.csv", index=False)
    given = ["pairs.csv", *COLUMNS, "--model", model_folder, "--json"]
    assert "In row 4, 'the film'" in run("heads", *given)[0]

    def saved(command, file, *options):
        status, out, _ = run(command, *given, "--skip-unusable", *options)
        assert not status
        return nl.load(json.loads(out)["files"][file])

    np.testing.assert_allclose(
        saved("heads", "result").attribution, nl.head_scores(model, task).attribution
    )
    np.testing.assert_allclose(
        saved("chronometry", "chronometry").margins, nl.chronometry(model, task).margins
    )
    patched = saved("patch", "result", "--head", "1.2", "--head", "L0H3", "--direction", "denoise")
    expected = nl.patch(model, task, heads=[(1, 2), (0, 3)], direction="denoise")
    np.testing.assert_allclose(patched.effects, expected.effects)


def test_a_command_that_needs_labels_says_so_of_completions(run):
    for command in ("discover", "fingerprint", "audit"):
        assert "completions have no labels" in run(command, "ioi", "--model", "./missing")[0]
