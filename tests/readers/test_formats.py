"""JSON, Parquet, spreadsheets, folders and Hugging Face data sets, and tables written out."""

import json

import datasets
import pandas as pd
import pytest

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError
from noir_lens.readers import load_task, load_texts
from noir_lens.tables import write_table

FRAME = pd.DataFrame(
    {"text": ["NA", "see you, café", "null", "win big"], "label": ["ham", "ham", "spam", "spam"]}
)


def holds_the_frame(task):
    return task.to_frame().to_dict("list") == FRAME.to_dict("list")


@pytest.fixture
def data_set():
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["spam", "ham"])
    )
    rows = {"text": [*FRAME["text"], "unlabelled"], "label": [1, 1, 0, 0, -1]}
    return datasets.Dataset.from_dict(rows, features=features)


JSON_FORMS = {
    **{
        f"{orient}.json": FRAME.to_json(orient=orient, indent=2)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "nested.json": json.dumps(FRAME.to_dict("list") | {"source": [{"text": "web"}] * 4}),
    "wrapped.json": json.dumps({"version": 1, "examples": FRAME.to_dict("records")}),
    **dict.fromkeys(
        ("lines.jsonl", "lines.json", "lines.txt"), FRAME.to_json(orient="records", lines=True)
    ),
}


@pytest.mark.parametrize("name", JSON_FORMS)
def test_every_layout_of_json_gives_the_same_rows(name, tmp_path):
    (tmp_path / name).write_text(JSON_FORMS[name])
    assert holds_the_frame(load_task(tmp_path / name))


def test_half_an_emoji_in_json_becomes_text_that_can_be_encoded(tmp_path):
    (tmp_path / "cut.jsonl").write_text('{"text": "so good \\ud83d"}')
    assert load_texts(tmp_path / "cut.jsonl") == ["so good ?"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": }\n', "Line 2 .* not valid JSON"),
        ("a.json", "[" * 100_000, "too deep"),
        ("a.json", "[1, 2]", "no table"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 1}]}', "'train', 'test'"),
        ("a.json", '{"text": ["a", "b"], "label": ["c"]}', "differ in length"),
        ("a.parquet", "text,label", "not a Parquet file"),
        ("a.xlsx", "text,label", "not a spreadsheet"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(NoirLensError, match=message):
        load_task(tmp_path / name)


@pytest.mark.parametrize(
    ("source", "message"),
    [("no/such.csv", "no file no/such.csv"), ([1], "this list"), ("", "path")],
)
def test_what_is_no_source_is_refused(source, message):
    with pytest.raises(NoirLensError, match=message):
        load_task(source)


def test_a_workbook_is_read_from_its_longest_sheet_below_any_title(tmp_path, caplog):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["Collected in May"]}).to_excel(book, sheet_name="Notes")
        numbered = FRAME.assign(label=[0, 0, 1, 1])
        numbered.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
        book.sheets["Data"]["A1"] = "Messages"
    assert holds_the_frame(load_task(tmp_path / "book.xlsx", label_map={"0": "ham", "1": "spam"}))
    assert "sheet 'Data'" in caplog.text


def test_empty_rows_do_not_make_a_sheet_the_longest(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        FRAME[1:3].to_excel(book, sheet_name="Sample", index=False, startrow=20)
        FRAME.to_excel(book, sheet_name="Data", index=False)
    assert holds_the_frame(load_task(path))


def test_an_option_that_would_have_no_effect_is_refused(tmp_path):
    FRAME.to_excel(tmp_path / "a.xlsx")
    FRAME.to_parquet(tmp_path / "a.parquet")
    for source, option, value in [
        (write_table(FRAME, tmp_path / "a.csv"), "sheet", 0),
        (write_table(FRAME, tmp_path / "a.jsonl"), "sep", ";"),
        (tmp_path / "a.xlsx", "sep", ";"),
        (tmp_path / "a.parquet", "encoding", "cp1250"),
        (tmp_path, "sheet", "Data"),
        (FRAME, "header", False),
    ]:
        with pytest.raises(NoirLensError, match=f"{option}= .* does not apply"):
            load_task(source, **{option: value})


def test_a_longer_sheet_without_labels_gets_a_message_that_offers_the_others(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"text": [f"new one {i}" for i in range(9)]}).to_excel(book, sheet_name="New")
        FRAME.to_excel(book, sheet_name="Coded", index=False, startrow=2)
    with pytest.raises(NoirLensError, match="'New', 'Coded'; sheet= or --sheet"):
        load_task(path)
    for options in ({"sheet": "coded"}, {"sheet": 1, "header": 2}):
        assert holds_the_frame(load_task(path, **options))
    with pytest.raises(NoirLensError, match="use one of 'New', 'Coded'"):
        load_task(path, sheet="Old")


@pytest.mark.parametrize(("name", "save"), [("a.parquet", "to_parquet"), ("a.xlsx", "to_excel")])
def test_the_size_limit_counts_what_a_compressed_file_unpacks_to(name, save, tmp_path, monkeypatch):
    frame = pd.DataFrame({"text": [f"{i}{'a' * 30_000}" for i in range(10)], "label": "ham"})
    getattr(frame, save)(tmp_path / name)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    with pytest.raises(NoirLensError, match=r"Unpacked.*over the limit"):
        load_task(tmp_path / name)


def test_a_folder_has_one_sub_folder_per_label(tmp_path):
    for i, (text, label) in enumerate(FRAME.itertuples(index=False)):
        (tmp_path / label.title()).mkdir(exist_ok=True)
        (tmp_path / label.title() / f"{i}.txt").write_text(f"{text}\n", encoding="utf-8")
    (tmp_path / "Ham" / ".DS_Store").write_bytes(b"\0")
    (tmp_path / "README").write_text("About this folder")
    assert holds_the_frame(load_task(tmp_path))
    assert load_texts(tmp_path / "Spam") == ["null", "win big"]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("train/ham/1.txt", "no folders inside"),
        ("train/all.csv", "one file"),
        ("1.txt", "per label"),
    ],
)
def test_a_folder_of_another_shape_is_refused(file, message, tmp_path):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("hello")
    with pytest.raises(NoirLensError, match=message):
        load_task(tmp_path)


def test_a_data_set_gives_its_class_names_in_memory_and_on_disk(data_set, tmp_path):
    data_set.to_parquet(tmp_path / "a.parquet")
    data_set.save_to_disk(tmp_path / "saved")
    FRAME.to_parquet(tmp_path / "plain.parquet")
    for source in (data_set, *tmp_path.iterdir()):
        assert holds_the_frame(load_task(source))
    assert load_task(data_set.select([3, 0])).texts == ("win big", "NA")


def test_the_train_split_is_read_and_without_one_the_user_is_asked(data_set):
    other = data_set.select([0])
    assert holds_the_frame(load_task(datasets.DatasetDict(test=other, train=data_set)))
    with pytest.raises(NoirLensError, match="splits 'dev', 'test'"):
        load_task(datasets.DatasetDict(dev=other, test=other))


def test_hf_names_a_data_set_and_optionally_its_split(data_set, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    data_set.to_parquet("inbox/train.parquet")
    data_set.select([1, 3]).to_parquet("inbox/test.parquet")
    task = load_task("hf:inbox")
    assert holds_the_frame(task)
    assert task.name == "inbox"
    assert len(load_task("hf:inbox::test")) == 2


def test_an_unreachable_data_set_gets_one_line(monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("No route\nto the hub")

    monkeypatch.setattr(datasets, "load_dataset_builder", unreachable)
    with pytest.raises(NoirLensError, match=r"Cannot load hf:a/b \(No route\); check"):
        load_task("hf:a/b")


AWKWARD = ["=1+1", " @SUM(A1)", "-2+3", "+1", "NA", 'a,"b"\r\n\tc', "</script> é"]


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.TSV", "\t")])
def test_no_formula_runs_in_a_written_table(name, separator, tmp_path):
    path = write_table(pd.DataFrame({"text": AWKWARD, "=margin": -1.5}), tmp_path / name)
    table = pd.read_csv(path, sep=separator, keep_default_na=False)
    assert table["text"].tolist() == [f"'{text}" for text in AWKWARD[:4]] + AWKWARD[4:]
    assert set(table["'=margin"]) == {-1.5}


def test_written_identifiers_still_join(tmp_path):
    ids = pd.DataFrame({"id": [2**60 + 1, None], "code": ["007", "-5"]}, dtype=object)
    written = write_table(ids, tmp_path / "ids.csv").read_text().split()
    assert written[1:] == [f'{2**60 + 1},"007"', '"","-5"']


def test_json_lines_hold_every_text_exactly(tmp_path):
    path = write_table(pd.DataFrame({"text": AWKWARD}), tmp_path / "out.jsonl")
    assert [json.loads(line)["text"] for line in path.read_bytes().splitlines()] == AWKWARD


def test_json_lines_keep_the_digits_of_a_number(tmp_path):
    path = write_table(pd.DataFrame({"score": [0.123456789012345]}), tmp_path / "out.jsonl")
    assert json.loads(path.read_text()) == {"score": 0.123456789012345}


def test_an_unknown_suffix_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(NoirLensError, match=r"\.csv, \.tsv or \.jsonl"):
        write_table(FRAME, tmp_path / "out.xlsx")
    assert not list(tmp_path.iterdir())
