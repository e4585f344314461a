import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import noir_lens as nl


@pytest.fixture(scope="module", params=["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def model(request):
    """Building prompts needs only a model's tokenizer and two settings."""
    cfg = SimpleNamespace(default_prepend_bos=False, n_ctx=64)
    return SimpleNamespace(tokenizer=AutoTokenizer.from_pretrained(request.param), cfg=cfg)


@pytest.mark.parametrize(
    ("prompt", "answer", "rival", "written"),
    [
        ("She gave it to", "Mary", " John", ("She gave it to Mary", "She gave it to John")),
        ("She gave it to ", "Mary", "John", ("She gave it to Mary", "She gave it to John")),
        ("Answer:\n", "yes", "no", ("Answer:\nyes", "Answer:\nno")),
        ("Answer: (", "A", "B", ("Answer: (A", "Answer: (B")),
        ("Answer:", "(A)", "(B)", ("Answer: (A", "Answer: (B")),
        ("It is", "not good", "not bad", ("It is not good", "It is not bad")),
        ("I really don", "'t", ".", ("I really don't", "I really don.")),
        ("It costs $", "5", "7", ("It costs $5", "It costs $7")),
        ("in the year 19", "4", "7", ("in the year 194", "in the year 197")),
    ],
)
def test_a_word_is_scored_by_the_token_with_which_it_continues_the_prompt(
    model, prompt, answer, rival, written
):
    prompts = nl.Completions([prompt], [answer], rivals=[rival], corrupted=[prompt]).tokenized(
        model
    )
    ((own,),), ((other,),) = prompts.objective.answer_ids, prompts.objective.rival_ids
    assert tuple(model.tokenizer.decode([*prompts.tokens[0], x]) for x in (own, other)) == written
    assert prompts.corrupted == prompts.tokens


@pytest.mark.parametrize(("answer", "scored"), [("4", "4"), ("(B)", "B")])
def test_a_lone_space_or_bracket_is_not_taken_for_the_answer(model, answer, scored):
    (token,) = nl.Completions(["The result is"], [answer]).scored_tokens(model)["answer"][0]
    assert token.strip() == scored


def test_the_bos_is_never_doubled(model):
    bos = model.tokenizer.bos_token
    for tokens in nl.Completions([f"{bos}It is", "It is"], ["so"] * 2, prepend_bos=True).tokens(
        model
    ):
        assert model.tokenizer.decode(tokens) == f"{bos}It is"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (("It is", "good", "bad", "It is not"), "has 2 tokens and the corrupted one 3"),
        (("It is", "good", "good enough", "It was"), "share their first token"),
        (("It is", ["good", "fine"], ["bad", "fine"], "It was"), "share their first token"),
        (("so " * 99, "good", "bad", "so " * 99), "longer than the model's 64"),
        (("", "good", "bad", ""), "is empty"),
    ],
)
def test_an_unusable_row_is_named_and_can_be_set_aside(model, row, words):
    prompts, answers, rivals, corrupted = zip(("He is", "in", "out", "She is"), row, strict=True)
    task = nl.Completions(prompts, answers, rivals=rivals, corrupted=corrupted)
    with pytest.raises(nl.NoirLensError, match=f"row 1.*{words}.*usable") as refusal:
        task.tokens(model)
    assert "\n" not in str(refusal.value) and task.usable(model).prompts == ("He is",)


@pytest.mark.parametrize("name", ["ioi", "capitals"])
def test_every_built_in_row_is_usable_and_distinct(model, name):
    task = nl.load_task(name)
    assert len(task.distinct().usable(model)) == len(task) >= 50
    assert task.tokens(model) == [model.tokenizer.encode(prompt) for prompt in task.prompts]


@given(st.integers(1, 19), st.integers(0, 99))
def test_a_split_keeps_each_row_whole_and_on_one_side(n, seed):
    task = nl.load_task("capitals")[:20]
    train, rest = (set(map(tuple, side.to_frame().to_numpy())) for side in task.split(n, seed))
    assert len(train) == n and not train & rest
    assert train | rest == set(map(tuple, task.to_frame().to_numpy()))


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: nl.Completions(["a", "b"], ["x"]), "one for each prompt"),
        (lambda: nl.Completions(["a"], "x"), "not one string"),
        (lambda: nl.Completions(["a"], [7]), "answer in row 0"),
        (lambda: nl.Completions(["a"], ["x"], rivals=[[]]), "rival in row 0"),
        (lambda: nl.Completions([], []).tokens(tiny.model()), "no prompts"),
        (lambda: nl.load_task("ioi", label_map={0: "no"}), "'label_map' is not known"),
    ],
)
def test_bad_input_is_refused(attempt, words):
    with pytest.raises(nl.NoirLensError, match=words):
        attempt()


def test_files_give_prompts_by_column_or_by_template(tmp_path):
    rows = [
        {"land": "Peru", "city": ["Lima", "Cusco"], "other": "Chile", "wrong": " Santiago"},
        {"land": "Cuba", "city": None, "other": "Peru", "wrong": "Lima"},
    ]
    (path := tmp_path / "facts.json").write_text(json.dumps(rows))
    for corrupted in ("other", "In {other} is"):
        task = nl.load_task(
            path, template="In {land} is", answer="city", rival="wrong", corrupted=corrupted
        )
        assert task.to_frame().to_numpy().tolist() == [
            ["In Peru is", ("Lima", "Cusco"), " Santiago", "In Chile is"]
        ]
    task.to_frame().to_csv(path := tmp_path / "again.csv", index=False)
    assert nl.load_task(path, answer="answer").answers == task.answers
    (path := tmp_path / "sums.csv").write_text("My sums\nClean;Result\n2 + 2 =;4\n3 + 4 =;07\n")
    task = nl.load_task(path, prompt="clean", answer="result")
    assert (task.name, task.prompts, task.answers) == ("sums", ("2 + 2 =", "3 + 4 ="), ("4", "07"))
    with pytest.raises(nl.NoirLensError, match="no column 'prompt'"):
        nl.load_task(path, answer="result")


def test_reading_and_dividing_data_does_not_wait_for_torch():
    script = "import sys, noir_lens as nl; [nl.load_task(x).split(8) for x in ('ioi', 'spam')]"
    subprocess.run(
        [sys.executable, "-c", f"{script}; sys.exit('torch' in sys.modules)"], check=True
    )
