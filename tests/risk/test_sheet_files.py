"""What people have put into a sheet's file outlasts the next round of labelling."""

import re
import subprocess
import sys
import zipfile

import openpyxl
import pytest
from openpyxl.comments import Comment
from openpyxl.styles import Font
from openpyxl.worksheet.datavalidation import DataValidation

import llmcal
from llmcal import LlmcalError
from llmcal.api import label as labelling
from tests.helpers import allowing, write_csv
from tests.risk.test_labelling import fill, pile, rows_of, sheet_of

pytestmark = allowing("only those are used")
SCORES, TRUTH = pile(60)
WORKSHEET = "xl/worksheets/sheet1.xml"


def parts_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edit_worksheet(path, pattern, replacement):
    parts = parts_of(path)
    parts[WORKSHEET], count = re.subn(pattern, replacement, parts[WORKSHEET])
    assert count
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def drawn_at_once(n, tmp_path):
    llmcal.label(SCORES, n=n, out=tmp_path / "at-once.csv")
    return rows_of(tmp_path / "at-once.csv")


def test_a_workbook_keeps_all_but_its_new_cells(tmp_path):
    path = sheet_of(SCORES, TRUTH, tmp_path / "sheet.xlsx", n=5)
    workbook = openpyxl.load_workbook(path)
    sheet = workbook.active
    sheet.insert_rows(1)
    sheet.insert_cols(2)
    sheet["A1"], sheet["B3"], sheet["G4"] = "Round one é", "no header", "=1+1"
    sheet["D3"], sheet["D9"], sheet["C9"].font, sheet["A40"].font = "=Guide!A1", "=G9", Font(b=True), Font()
    sheet["D4"].comment = Comment("unsure", "labeller")
    sheet.add_data_validation(DataValidation("list", "Guide!$A$1:$A$3", sqref="D3:D99"))
    workbook.create_sheet("Guide", 1)["A1"] = "sales"
    workbook.save(path)
    # A spreadsheet program stores each formula's value too.
    edit_worksheet(path, rb'<c r="D3">.*?</c>', b'<c r="D3" t="str"><f>Guide!A1</f><v>sales</v></c>')
    before, typed = parts_of(path), rows_of(path)

    llmcal.label(SCORES, n=4, out=path)

    after = parts_of(path)
    assert {name for name in before | after if before.get(name) != after.get(name)} == {WORKSHEET}
    assert after[WORKSHEET].split(b"</sheetData>")[1] == before[WORKSHEET].split(b"</sheetData>")[1]
    assert rows_of(path) == typed + drawn_at_once(9, tmp_path)[5:] and typed[0]["label"] == "sales"
    sheet = openpyxl.load_workbook(path).active
    kept = [sheet[name].value for name in ("A1", "B3", "G4", "D3", "D9")]
    assert kept == ["Round one é", "no header", "=1+1", "=Guide!A1", "=G9"]
    assert sheet["C9"].font.b and sheet["C9"].data_type == "s" and sheet["C9"].value.startswith("=")
    assert sheet["D4"].comment.text == "unsure" and sheet["E11"].value.endswith("draw 9")


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        (rb"</sheetData>", b'<row r="7"><c r="A7"><f>Z1</f></c></row></sheetData>', "formula in A7"),
        (rb'<row r="\d+"', b"<row", "keep all the rest"),
    ],
)
def test_a_workbook_that_would_lose_something_is_refused(pattern, replacement, cause, tmp_path):
    path = sheet_of(SCORES, TRUTH, tmp_path / "sheet.xlsx", n=5)
    edit_worksheet(path, pattern, replacement)
    before = path.read_bytes()
    with pytest.raises(LlmcalError, match=cause):
        llmcal.label(SCORES, n=4, out=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("separator", "line_end", "note"), [(";", "\n", "x"), (",", "\r\n", "x"), ("\t", "\n", '"x')]
)
def test_a_text_file_keeps_every_byte(separator, line_end, note, tmp_path):
    rows, path = drawn_at_once(9, tmp_path), tmp_path / "sheet.csv"
    quote = '"' if separator == "," else ""
    lines = [["Round one é"], ["Drawn", "", "label", "ID"]]
    lines += [[quote + row["drawn"] + quote, note, "sales", row["id"]] for row in rows[:5]]
    before = line_end.join(map(separator.join, lines)).encode()
    path.write_bytes(before)
    llmcal.label(SCORES, n=4, out=path)
    added = [separator.join([quote + row["drawn"] + quote, "", "", row["id"]]) for row in rows[5:]]
    assert path.read_bytes() == before + line_end.join(["", *added, ""]).encode()


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "json", "jsonl", "parquet"])
def test_two_rounds_give_what_one_does(suffix, tmp_path):
    texts = [[f'<b> & "é😀\uffff\x01"\t{row}\nsecond line', f"-{row} a"] for row in range(9)]
    questions = write_csv(tmp_path / "pile.csv", [["text", "Customer Name"], *texts])
    for name, n in (("two", 4), ("two", 5), ("one", 9)):
        llmcal.label(questions, n=n, out=tmp_path / f"{name}.{suffix}", context_columns=["Customer Name"])
    rows = rows_of(tmp_path / f"two.{suffix}")
    assert rows == rows_of(tmp_path / f"one.{suffix}") and all(row["customer_name"] for row in rows)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs symbolic links and modes")
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_link_stays_a_link_and_a_private_sheet_stays_private(suffix, tmp_path):
    path, link = sheet_of(SCORES, TRUTH, tmp_path / f"sheet.{suffix}", n=5), tmp_path / f"link.{suffix}"
    path.chmod(0o600)
    link.symlink_to(path)
    llmcal.label(SCORES, n=4, out=link)
    assert link.is_symlink() and len(rows_of(path)) == 9 and path.stat().st_mode & 0o777 == 0o600


def saving_while_drawing(monkeypatch, save):
    draw = labelling._new_rows

    def drawn(*arguments):
        monkeypatch.undo()
        save()
        return draw(*arguments)

    monkeypatch.setattr(labelling, "_new_rows", drawn)


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.xlsx", "sheet.jsonl"])
def test_labels_that_are_saved_meanwhile_stay_beside_the_new_rows(name, tmp_path, monkeypatch):
    llmcal.label(SCORES, n=5, out=(path := tmp_path / name))
    whole = drawn_at_once(9, tmp_path)
    saving_while_drawing(monkeypatch, lambda: fill(path, TRUTH))
    with pytest.raises(LlmcalError, match="was saved while"):
        llmcal.label(SCORES, n=4, out=path)
    llmcal.label(SCORES, n=4, out=path)
    assert rows_of(path) == [row | {"label": TRUTH[row["id"]]} for row in whole[:5]] + whole[5:]


def test_a_file_that_appears_meanwhile_is_left_as_it_was_saved(tmp_path, monkeypatch):
    path = tmp_path / "sheet.csv"
    saving_while_drawing(monkeypatch, lambda: path.write_text("mine"))
    with pytest.raises(LlmcalError, match="was saved while"):
        llmcal.label(SCORES, n=4, out=path)
    assert path.read_text() == "mine"


def test_an_empty_file_is_replaced(tmp_path):
    (path := tmp_path / "sheet.csv").touch()
    assert len(llmcal.label(SCORES, n=4, out=path)) == len(rows_of(path)) == 4


@pytest.mark.parametrize("max_error", [None, 0.1])
def test_asking_for_more_rows_than_there_are_gives_all(max_error, tmp_path):
    assert len(llmcal.label(SCORES, n=10**18, out=tmp_path / "sheet.csv", max_error=max_error)) == 60


@pytest.mark.parametrize(
    "mark",
    [
        *(f"random, seed 0, draw {number}" for number in (0, 5000, 10**30)),
        *(f"surest 25% for max-error {rate}, seed 0, draw 2" for rate in ("0.1.", "e", "-1", "0.0", "7")),
        pytest.param(f"random, seed {'9' * 5000}, draw 2", id="long seed"),
        pytest.param(f"surest {'9' * 400}% for max-error 0.1, seed 0, draw 2", id="long width"),
    ],
)
def test_a_mark_that_was_edited_is_refused_by_its_line(mark, tmp_path):
    path = sheet_of(SCORES, TRUTH, tmp_path / "sheet.csv", n=5)
    fill(path, TRUTH, lambda rows: [rows[0], rows[1] | {"drawn": mark}, *rows[2:]])
    with pytest.raises(LlmcalError, match="line 3: .*back as it was"):
        llmcal.label(SCORES, n=4, out=path)
    with pytest.raises(LlmcalError, match="line 3: .*back as it was|lacks draw"):
        llmcal.fit(SCORES, answer_key=path)


@pytest.mark.skipif(sys.platform == "win32", reason="a limit on the size of files stands in for a full disk")
def test_a_workbook_on_a_full_disk_is_one_error(tmp_path):
    write_csv(tmp_path / "pile.csv", [["text"], *([f"message {row}"] for row in range(500))])
    program = (
        "import resource, sys; from llmcal.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); sys.exit(main())"
    )
    command = [sys.executable, "-B", "-c", program, "label", "pile.csv", "--n", "500", "--out", "sheet.xlsx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "cannot write sheet.xlsx" in done.stderr and "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["pile.csv"]
