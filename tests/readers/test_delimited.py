"""CSV and TSV files, as people and spreadsheets save them."""

import csv
import gzip
import io
from contextlib import suppress

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError
from noir_lens.readers import load_task, load_texts

ROWS = [
    ("Win £500, today", "spam"),
    ('She said "café"; I went', "ham"),
    ("Two lines,\nof spam", "spam"),
    ("It’s at noon", "ham"),
]
HEADER = ("text", "label")


def delimited(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def rows_of(task):
    return list(zip(task.texts, task.labels, strict=True))


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return write


FORMS = {
    "clean": delimited([HEADER, *ROWS]),
    "semicolons": delimited([HEADER, *ROWS], delimiter=";"),
    "Excel's hint": "sep=;\r\n" + delimited([HEADER, *ROWS], delimiter=";"),
    "old Mac line ends": delimited([HEADER, *ROWS]).replace("\r\n", "\r"),
    "no header": delimited(ROWS),
    "no header, label first": delimited([row[::-1] for row in ROWS], delimiter="\t"),
    "unknown names, spare columns": delimited((*row, "", "") for row in [("v1", "v2"), *ROWS]),
    "title": delimited([("My data", ""), (), ("Exported", "May"), HEADER, *ROWS]),
    "title, no header": delimited([("My data",), *ROWS]),
    "empty rows": delimited([(), HEADER, ROWS[0], ("", ""), *ROWS[1:], (), ()]),
    "header repeated": delimited([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "pandas' index": delimited([("", *HEADER), *((i, *row) for i, row in enumerate(ROWS))]),
    "pandas' numbers for a header": delimited([(0, 1), *ROWS]),
    "spaces after commas": delimited([HEADER, *ROWS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_rows(form, write):
    task = load_task(write(FORMS[form], "inbox.csv"))
    assert (task.name, rows_of(task)) == ("inbox", ROWS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_every_encoding_gives_the_same_rows_and_a_guess_is_said(encoding, write, caplog):
    assert rows_of(load_task(write(FORMS["clean"], encoding=encoding))) == ROWS
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


def test_utf8_that_looks_like_noise_or_names_another_encoding_is_still_utf8(write):
    rows = [("charset=windows-1252 ¤§¶Ã©±\x1b\x07 ☃", "spam"), ("Привет 你好 👩‍💻 a\u2028b", "ham")]
    assert rows_of(load_task(write(delimited([HEADER, *rows])))) == rows


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1250", ["Słaby", "Świetny film, polecam każdemu"]),
        ("cp1254", ["Sıkıcı", "Çok güzel bir film, beğendim"]),
        ("shift_jis", ["退屈な映画でした", "とても面白かったです"]),
        ("gbk", ["很无聊", "这部电影非常好看"]),
        ("cp1251", ["Скучно", "Отличный фильм"]),
        ("utf-16-le", ["Скучно", "A fine film"]),
    ],
)
def test_other_code_pages_are_read_right(encoding, texts, write):
    rows = list(zip(texts, ["bad", "good"], strict=True))
    assert rows_of(load_task(write(delimited([HEADER, *rows]), encoding=encoding))) == rows


def test_a_guessed_code_page_is_shown_by_the_letters_that_it_gave(write, caplog):
    assert load_texts(write("text\nWin £5 at the café\n", encoding="cp1252"))[0][4] == "£"
    assert "'£', 'é'" in caplog.text


def test_the_encoding_can_be_named(write):
    path = write("text\nŻle\n", encoding="cp852")
    assert load_texts(path, encoding="cp852") == ["Żle"]
    for wrong in ("utf-8", "no such"):
        with pytest.raises(NoirLensError, match="--encoding"):
            load_texts(path, encoding=wrong)


def test_an_accent_that_first_appears_late_in_a_file_is_read_right(write):
    assert load_texts(write("plain line\n" * 30_000 + "café", "late.txt"))[-1] == "café"


def test_texts_that_look_like_something_else_stay_text(write):
    texts = ("NA", "null", "None", "=1+1", "007", "1.0", "{text}", "<|endoftext|>", "C:\\new\\")
    rows = [(text, "ab"[i % 2]) for i, text in enumerate(texts)]
    assert load_task(write(delimited([HEADER, *rows]))).texts == texts


@pytest.mark.parametrize(
    "texts",
    [
        ['"Never closed', "plain one", '"Whole" and more', '"All in quotes"'],
        ['"Opens here', "plain one", "plain two", 'closes at 5 feet 11"'],
    ],
)
def test_stray_quotes_swallow_no_rows(texts, write, caplog):
    rows = list(zip([*texts, "more here", "and here"], ["ham", "spam"] * 3, strict=True))
    content = "".join(f"{label}\t{text}\n" for text, label in rows)
    assert rows_of(load_task(write(content, "messages"))) == rows
    assert "stray quotes" in caplog.text


@pytest.mark.parametrize("options", [{}, {"sep": "tab"}])
@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_two_stray_quotes_swallow_no_rows_of_a_file_that_was_not_quoted(options, gap, write):
    texts = ['"Opens here', "plain one", 'closes at 11"', 'a 5" disk', "more here", "and here"]
    content = gap.join(["id\ttext", *map("{}\t{}".format, range(6), texts)])
    assert load_texts(write(content, "typed.tsv"), **options) == texts


@pytest.mark.parametrize(("name", "sep"), [("a.csv", ","), ("a.tsv", "\t"), ("a.txt", ";")])
def test_a_text_that_pandas_quoted_is_whole_even_if_its_lines_look_like_rows(name, sep, write):
    rows = [(f"one{sep}ham\ntwo{sep}spam\nthree", "ham"), *ROWS]
    content = pd.DataFrame(rows, columns=HEADER).to_csv(sep=sep, index=False)
    assert rows_of(load_task(write(content, name))) == rows


def test_a_stray_quote_leaves_well_quoted_rows_as_they_are(write):
    content = FORMS["clean"] + '"Great" offer,spam\n'
    assert rows_of(load_task(write(content))) == [*ROWS, ('"Great" offer', "spam")]


def test_quoting_that_first_appears_late_in_a_file_is_honoured(write):
    rows = [(f"plain text {i}", "ham") for i in range(5_000)] + ROWS
    assert rows_of(load_task(write(delimited([HEADER, *rows])))) == rows


def test_long_texts_full_of_separators_do_not_hide_the_real_one(write):
    rows = [("a;b;c\td|e\n" * 20_000 + "end", "spam"), *ROWS]
    assert rows_of(load_task(write(delimited([HEADER, *rows])))) == rows


def test_a_header_of_two_tiers_is_read_from_the_lower(write):
    rows = [(f"some text {i}", "ab"[i % 2]) for i in range(30)]
    path = write(delimited([("Survey", "Coding"), ("Feedback", "Verdict"), *rows]))
    assert rows_of(load_task(path, text="feedback")) == rows


def test_a_long_first_text_with_a_label_of_its_own_is_not_a_header(write):
    rows = [("a text that goes on " * 5 + "and on", "rare"), *ROWS]
    assert rows_of(load_task(write(delimited(rows)))) == rows


def test_skipped_rows_are_counted(write, caplog):
    load_task(write("A title\n" + FORMS["empty rows"] + "no label\ntext,label\n"))
    for count in ("1 repeat", "1 title row", "3 empty row", "2 row(s) without"):
        assert count in caplog.text


def test_a_headerless_file_with_two_text_columns_asks_which(write):
    path = write(delimited((i % 2, f"title no {i}", f"body no {i}") for i in range(6)))
    with pytest.raises(NoirLensError, match=r"--text among .*'2' \('body no 0'\)"):
        load_task(path)
    assert load_task(path, text="2", label_map={0: "no", 1: "yes"}).texts[0] == "body no 0"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("text,label\n", "no rows"),
        ("text,label\na b,\nc d,\n", "Every row lacks"),
        ("text\nhello there\nbye now\n", "one column"),
        ("text,label\nhello,ham\nhi,ham\n", "only one class"),
        ("text,label\nhi,ham\nwell, then,spam\nyo,ham\n", r"Row 3 \('well'.*quotes"),
        ('text,label\nhi,ham\nyo,spam\n"cut off, in the mid', "Line 4 .* unmatched quote"),
        ("0 dull , slow , long .\n1 a joy , truly .\n0 no .\n", "only a space"),
        ("id,label\na1,ham\nb2,spam\nc3,ham\nd4,spam\n", "holds the texts"),
        ("id,kind\na1,ham\nb2,spam\nc3,ham\nd4,spam\n", "holds the texts"),
        ("id,label\n1,ham\n2,spam\n", "holds the texts"),
    ],
)
def test_a_file_that_cannot_be_read_gets_one_line_that_names_the_cause(content, message, write):
    with pytest.raises(NoirLensError, match=message) as refusal:
        load_task(write(content))
    assert "\n" not in str(refusal.value)


def test_a_file_over_the_limit_is_refused_unread(write):
    path = write("")
    with path.open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(NoirLensError, match="over the limit"):
        load_task(path)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("lines.txt", 'Well, yes\n\n"No", he said\n', {}),
        ("one.csv", 'text\n"Well, yes"\n"""No"", he said"\n', {}),
        ("typed.csv", 'Text\nWell, yes\n"No", he said\n', {}),
        ("bare.csv", '"Well, yes"\n"""No"", he said"\n', {}),
        ("named.csv", 'Notes\n"Well, yes"\n"""No"", he said"\n', {"text": "notes"}),
        ("table.txt", 'id;message\n1;Well, yes\n2;"""No"", he said"\n', {}),
        ("labelled", 'ham\tWell, yes\nham\t"No", he said\n', {"text": 1}),
        ("list.json", '["Well, yes", "\\"No\\", he said"]', {}),
    ],
)
def test_unlabelled_texts_are_read_whole(name, content, options, write):
    assert load_texts(write(content, name), **options) == ["Well, yes", '"No", he said']


def test_prose_in_a_file_called_csv_is_not_split_at_its_commas(write):
    texts = ["Well, yes it is", "No, thank you", "Hello, how are you"]
    assert load_texts(write("\n".join(texts))) == texts


@pytest.mark.parametrize("name", ["Feedback", "Wortlaut"])
def test_quoted_cells_of_several_lines_are_one_text_each(name, write):
    emails = [f"Dear all, hello\n\n{'A line, and more. ' * i}\nBye, me {i}" for i in range(30)]
    assert load_texts(write(delimited([("id", name), *enumerate(emails)]))) == emails


LONE_COLUMNS = [
    ["Great film", "Slow, but fine", "Awful service", "I liked it; mostly", "Dull"],
    ["Win $1,000 now", "Call me at 5,ok"],
    ["a;b c", "d;e f", "g;h i"],
]


@pytest.mark.parametrize("texts", LONE_COLUMNS)
def test_a_lone_column_is_read_whole_or_asks_about_its_header(texts, write):
    assert load_texts(write(pd.DataFrame({"Feedback": texts}).to_csv(index=False))) == texts
    assert load_texts(write("\n".join(texts), "lines.txt")) == texts
    assert load_texts(write("\n".join(texts)), sep="none", header=False) == texts
    unknown = write(pd.DataFrame({"Wortlaut": texts}).to_csv(index=False))
    assert load_texts(unknown, sep=",", header=True) == texts
    for content in (unknown.read_text(), delimited(zip(texts)), "\n".join(texts)):
        try:
            assert load_texts(write(content)) == texts
        except NoirLensError as refusal:
            assert "--no-header" in str(refusal)


def test_a_header_is_found_by_its_row_number(write):
    path = write(delimited([("Exported", "May"), (), ("Wortlaut", "Urteil"), *ROWS]))
    with pytest.raises(NoirLensError, match="--header-row 2"):
        load_task(path)
    assert rows_of(load_task(path, header=2)) == ROWS


@pytest.mark.parametrize(("row", "number"), [(("not yet read", -1), -1), (("Total", 60), 60)])
def test_the_option_that_a_message_names_drops_a_numbered_label(row, number, write):
    path = write(delimited([HEADER, *ROWS, row]))
    with pytest.raises(NoirLensError, match=f"label_map={{{number}: None}}"):
        load_task(path)
    assert rows_of(load_task(path, label_map={number: None})) == ROWS


def test_a_gzipped_file_is_read_within_the_limit_once_unpacked(tmp_path, monkeypatch):
    path = tmp_path / "inbox.csv.gz"
    packed = gzip.compress(delimited([HEADER, *ROWS * 500]).encode())
    path.write_bytes(packed)
    task = load_task(path)
    assert (task.name, rows_of(task)) == ("inbox", ROWS * 500)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10_000)
    with pytest.raises(NoirLensError, match=r"Unpacked.*over the limit"):
        load_task(path)
    path.write_bytes(packed[:40])
    with pytest.raises(NoirLensError, match="Cannot read"):
        load_task(path)


def test_reading_leaves_the_csv_modules_field_limit_as_it_was(write):
    before = csv.field_size_limit(1_000)
    try:
        assert load_texts(write("text\n" + "a" * 5_000)) == ["a" * 5_000]
        assert csv.field_size_limit() == 1_000
    finally:
        csv.field_size_limit(before)


ANY_TEXT = st.text(
    st.sampled_from(list(',;\t|"\n 01a')) | st.characters(codec="utf-8"), max_size=30
)


@settings(max_examples=150)
@given(
    texts=st.lists(ANY_TEXT.filter(str.strip), min_size=2, max_size=8),
    columns=st.sampled_from(["T", "iT", "TL", "LT", "iTL"]),
    name=st.sampled_from(["text", "Feedback", "Wortlaut", None]),
    sep=st.sampled_from(",;\t|"),
    with_pandas=st.booleans(),
)
def test_written_texts_come_back_or_are_refused_and_are_never_other_texts(
    tmp_path_factory, texts, columns, name, sep, with_pandas
):
    cells = {"i": range(len(texts)), "T": texts, "L": (["ham", "spam"] * 4)[: len(texts)]}
    names = [{"i": "id", "T": name, "L": "Urteil"}[column] for column in columns]
    rows = list(zip(*map(cells.get, columns), strict=True))
    if with_pandas:
        options = {"sep": sep, "index": False, "lineterminator": "\r\n"}
        content = pd.DataFrame(rows).to_csv(header=names if name else False, **options)
    else:
        content = delimited([names] * bool(name) + rows, delimiter=sep)
    path = tmp_path_factory.getbasetemp() / "arbitrary.csv"
    path.write_bytes(content.encode())
    expected = [text.replace("\r\n", "\n").replace("\r", "\n").strip() for text in texts]

    settled = {"sep": sep, "header": bool(name), "text": columns.index("T")}
    assert load_texts(path, **settled) == expected
    with suppress(NoirLensError):
        assert load_texts(path) == expected
    with suppress(NoirLensError):
        assert list(load_task(path).texts) == expected


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    texts=st.lists(st.text("ab c,;\t|\"'\\\né£’=1", max_size=20), min_size=4, max_size=12),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    order=st.sampled_from([1, -1]),
)
def test_any_table_survives_a_round_trip(
    tmp_path_factory, texts, delimiter, quoting, line_end, encoding, order
):
    rows = [(f"{text}some café words{text}", "AB"[i % 2]) for i, text in enumerate(texts)]
    table = [row[::order] for row in [HEADER, *rows]]
    content = delimited(table, delimiter=delimiter, quoting=quoting, lineterminator=line_end)
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    path.write_bytes(content.encode(encoding))
    # One accented letter fits several code pages, so a code page is named. Unicode must be found.
    task = load_task(path, encoding=encoding if encoding == "cp1252" else None)
    assert rows_of(task) == [(text.strip(), label) for text, label in rows]
