import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import llmcal
from llmcal import LlmcalError, LlmcalWarning
from llmcal.data import reading as tables
from llmcal.data.question_files import open_table, to_questions
from llmcal.scoring.run import run_config
from tests.helpers import RANDOM_MODEL, write_csv

pytestmark = RANDOM_MODEL

EXPECTED = [
    ("Which is missing?", ["None", "NA", "null"], 2),
    ("Which agent, Señor?", ["007", "[4+2]", "1.50", "x"], 0),
    ("Last?", ["up", "down", "left", "right"], 3),
]
GRID = [["question", "A", "B", "C", "D", "answer"]]
GRID += [[q, *options, *[""] * (4 - len(options)), "ABCD"[label]] for q, options, label in EXPECTED]
RECORDS = [{"question": q, "choices": options, "answer": label} for q, options, label in EXPECTED]


def read(path, **options):
    run = run_config(None, options)
    return [(q.text, q.options, q.label) for q in to_questions(open_table(str(path), run), run).questions]


def joined(separator, end="\n", grid=GRID):
    return end.join(separator.join(row) for row in grid)


def lines(records):
    return "\n".join(map(json.dumps, records))


SAVED = {
    "semicolons.csv": joined(";"),
    "tabs.tsv": joined("\t"),
    "excel.csv": "\ufeffMy quiz;;\r\n;;\r\n" + joined(";", "\r\n\r\n") + "\r\n;;;;;\r\n",
    "typed.csv": joined(
        " ; ", grid=[[c.swapcase() for c in GRID[0]], *([*r[:-1], r[-1].lower()] for r in GRID[1:])]
    ),
    "from_one.csv": joined(
        ";", grid=[GRID[0], *([*r[:-1], n] for r, n in zip(GRID[1:], "314", strict=True))]
    ),
    "lines.jsonl": lines(RECORDS) + "\n\n",
    "array.json": json.dumps(RECORDS, indent=1),
    "texts.jsonl": lines(
        {"Question": q, "options": [f" {x}" for x in o], "label": o[i]} for q, o, i in EXPECTED
    ),
    "pandas.tsv": joined(
        "\t", grid=[["question", "choices", "answer"], *([q, repr(o), str(i)] for q, o, i in EXPECTED)]
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_files_as_people_save_them(tmp_path, name):
    (path := tmp_path / name).write_bytes(SAVED[name].encode())
    assert read(path) == EXPECTED


def test_workbooks_and_parquet(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["My quiz"], [], *GRID]:
        workbook.active.append(row)
    workbook.active["B5"] = 7
    workbook.active["B5"].number_format = "000"
    workbook.save(tmp_path / "q.xlsx")
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "q.parquet")
    assert read(tmp_path / "q.xlsx") == read(tmp_path / "q.parquet") == EXPECTED


def test_flags_name_other_columns(tmp_path):
    path = write_csv(tmp_path / "q.csv", [["Stem", "w", "x", "y", "z", "Key"], *GRID[1:]])
    assert read(path, question_column="stem", option_columns="w,x,y,z", answer_column="key") == EXPECTED


@pytest.mark.parametrize(
    ("rows", "form", "labels"),
    [
        ([["q", "2", "1", "1"], ["r", "1", "2", "2"]], "text", [1, 1]),
        ([["q", "x", "y", "1"], ["r", "x", "y", "1"]], "index1", [0, 0]),
        ([["q", "B", "A", "A"], ["r", "B", "A", "B"]], "letter", [0, 1]),
    ],
)
def test_an_answer_that_reads_two_ways_needs_the_flag(tmp_path, rows, form, labels):
    path = write_csv(tmp_path / "q.csv", [["question", "A", "B", "answer"], *rows])
    with pytest.raises(LlmcalError, match="--answer-format"):
        read(path)
    assert [label for _, _, label in read(path, answer_format=form)] == labels


def test_all_bad_rows_are_reported_before_the_model_loads(tmp_path):
    rows = [
        GRID[0],
        GRID[1],
        [*GRID[2][:-1], ""],
        [*GRID[1][:-1], "D"],
        ["", *GRID[3][1:]],
        ["q", "a", "", "c", "", "A"],
    ]
    with pytest.raises(
        LlmcalError, match=r"(?s)q.csv has 4.*3: .*no answer.*4: .*3 options.*5: .*empty.*6: option B"
    ):
        llmcal.score("no-such-model", write_csv(tmp_path / "q.csv", rows))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", joined(";").encode("cp1252"), "line 3.*not UTF-8"),
        ("q.csv", joined(";").encode("utf-16"), "not UTF-8"),
        ("q.csv", joined(",").encode(), "line 3.*quote text"),
        ("q.csv", b'question,A,B,answer\n"open,x,y,A\n', "line 2.*quote"),
        ("q.csv", b"", "empty"),
        ("q.csv", b"question,A,B,answer\n", "no rows"),
        ("q.csv", b"question,A,A,B,answer\nq,x,y,z,A", "two columns"),
        ("q.jsonl", lines(RECORDS).encode()[:-5], "line 3.*not valid JSON"),
        ("q.json", b"[" * 100_000, "nested"),
        ("q.jsonl", json.dumps(RECORDS[0] | {"choices": ["x"] * 1001}).encode(), "1,000"),
        ("q.xlsx", b"not a zip", "not a readable xlsx"),
        ("q.parquet", b"PAR1", "not a readable parquet"),
        ("q.xls", b"", "Save it as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_name_their_cause(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(LlmcalError, match=f"{name}.*{message}"):
        read(path)


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (path := tmp_path / "q.csv").open("wb") as file:
        file.truncate(tables.MAX_MEGABYTES * 2**20 + 1)
    with pytest.raises(LlmcalError, match="over the limit"):
        read(path)


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [
        ("q.csv", "question;A;B;answer\n", "Why?;so;no;A\n"),
        ("q.csv", "A;question;B;answer\n", 'so;"Why,\n\nthen?";no;A\n'),
        ("q.jsonl", "", json.dumps(RECORDS[1]) + "\n"),
    ],
)
def test_too_many_rows_are_refused_before_any_is_kept(tmp_path, monkeypatch, name, head, row):
    for module in ("table", "grids"):
        monkeypatch.setattr(f"llmcal.data.{module}.MAX_ROWS", 4)
    (path := tmp_path / name).write_text(head + row * 3)
    assert len(read(path)) == 3
    path.write_text(head + row * 5)
    monkeypatch.setattr("llmcal.data.reading._from_records", None)
    monkeypatch.setattr("llmcal.data.grids._from_grid", None)
    with pytest.raises(LlmcalError, match="over the limit of 4 rows"):
        read(path)


def test_answers_all_in_one_slot_draw_a_warning(tmp_path):
    with pytest.warns(LlmcalWarning, match="every right answer.*option C"):
        read(write_csv(tmp_path / "q.csv", [GRID[0], *[GRID[1]] * 5]))


def test_a_task_column_groups_the_report(tmp_path, tiny_folder):
    path = write_csv(
        tmp_path / "q.csv", [[*row, task] for row, task in zip(GRID, ["Task", "x", "y/z", "x"], strict=True)]
    )
    llmcal.score(tiny_folder, path, out=tmp_path / "run")
    tasks = llmcal.evaluate(llmcal.load_scores(tmp_path / "run"))["tasks"]
    assert {name: task["n"] for name, task in tasks.items()} == {"x": 2, "y/z": 1}


def test_labels_are_matched_whatever_their_case_and_a_misspelt_one_is_refused(tmp_path):
    rows = [["Text", "Label"], ["a", "Card lost"], ["b", "card "], ["c", "CARD"]]
    assert [q[2] for q in read(write_csv(tmp_path / "m.csv", rows), labels="card,card lost")] == [1, 0, 0]
    with pytest.raises(LlmcalError, match="line 5.*'crad'"):
        read(write_csv(tmp_path / "m.csv", [*rows, ["d", "crad"]]), labels="card,card lost")


def test_labels_that_are_found_in_the_file_may_not_look_alike(tmp_path):
    with pytest.raises(LlmcalError, match="'bill', 'bill.' look alike"):
        read(write_csv(tmp_path / "m.csv", [["text", "label"], ["a", "bill"], ["b", "bill."], ["c", "post"]]))


def test_the_shared_question_files(shared):
    folder = shared / "inputs/questions"
    clean = read(folder / "clean.csv")
    assert [label for _, _, label in clean] == [0, 2, 1, 2, 3, 1]
    assert {"None", "007", "NA", "null", "[4+2]"} <= {option for _, options, _ in clean for option in options}
    for name in ("excel.csv", "from_one.csv", "answer_as_text.jsonl"):
        assert read(folder / name) == clean
    refusals = {
        "ambiguous": "--answer-format",
        "bad_rows": "(?s)line 3.*no answer.*line 5",
        "windows_1252": "not UTF-8",
    }
    for name, message in refusals.items():
        with pytest.raises(LlmcalError, match=message):
            read(folder / f"{name}.csv")
