"""A label that cannot be read is refused with its line, its cause and the way out."""

import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError, LlmcalWarning, Scores
from llmcal.data.keys import is_same_text, lots
from llmcal.data.matching import Label, answer_indexes, table_readings
from llmcal.data.reading import from_columns
from llmcal.record.labels import Draw
from tests.helpers import planted_scores, write_csv

COLOURS = ("red", "green", "blue")


def read(*texts, options=COLOURS, chosen=None, **flags):
    table = from_columns("key.csv", [("label", list(texts))])
    return answer_indexes(
        table, [Label(row, text, options) for row, text in enumerate(texts, 2)], chosen, **flags
    )


@pytest.mark.parametrize(
    ("texts", "flags", "indexes"),
    [
        (["(a)", "B.", "c:"], {}, [0, 1, 2]),
        (["0", "2.0", "1,00"], {}, [0, 2, 1]),
        (["1", "3"], {}, [0, 2]),
        (["1", "2"], {"chosen": "index1"}, [0, 1]),
        (["1", "2"], {"preferred": ["letter", "index0"]}, [1, 2]),
        (["RED", "Blue"], {}, [0, 2]),
        (["TRUE", "false"], {"options": ("no", "yes")}, [1, 0]),
        (["Yes", "no"], {"options": ("false", "true")}, [1, 0]),
        (["B", "C"], {"options": ("0", "1", "2"), "allowed": table_readings(("0", "1", "2"))}, [1, 2]),
        (["-1", "1.0"], {"options": ("-1", "1", "7")}, [0, 1]),
        (["red", "Misc", "blue"], {"other_label": "misc"}, [0, -2, 2]),
    ],
)
def test_ways_to_write_a_label(texts, flags, indexes):
    assert read(*texts, **flags) == indexes


def test_unknown_labels_that_are_taken_are_counted():
    with pytest.warns(LlmcalWarning, match=r"2 label\(s\) are outside .*: pink, -1$"):
        assert read("red", "pink", "misc", "-1", takes_unknown=True, other_label="misc") == [0, -2, -2, -2]


@pytest.mark.parametrize(
    ("texts", "flags", "ending"),
    [
        (["A", "D"], {}, "3: the answer is 'D', but there are 3 options, A to C"),
        (["0", "2", "9"], {}, "4: the answer is '9', but there are 3 options, 0 to 2"),
        (["1", "3", "9"], {}, "4: the answer is '9', but there are 3 options, 1 to 3"),
        (["red", "pink"], {}, "3: the answer 'pink' is none of its 3 options (red, green, blue)"),
        (["pink"], {}, "2: the answer 'pink' is none of its 3 options (red, green, blue)"),
        (["red", "-1"], {}, "3: it has no answer (-1 hides a label)"),
        (["us", "Us"], {"options": ("US", "us")}, "3: the answer 'Us' matches more than one option"),
        (["1", "3"], {"allowed": table_readings(COLOURS)}, "counted from 1, pass --answer-format index1"),
        (["B", "C"], {"allowed": table_readings(COLOURS)}, "is none of its 3 options (red, green, blue)"),
        (["1", "3"], {"chosen": "index0"}, "there are 3 options, 0 to 2"),
        (["1", "2"], {}, "from 0 or a position counted from 1. Say which with --answer-format index0|index1"),
        (["red"], {"other_label": "Blue"}, "Blue is one of the options: it names the rows that fit none"),
        *(
            (["red", word], {}, f"pass --other-label {word}")
            for word in ("other", "None", "oos", "off_topic")
        ),
    ],
)
def test_each_refusal_names_its_cause(texts, flags, ending):
    with pytest.raises(LlmcalError) as raised:
        read(*texts, **flags)
    assert str(raised.value).endswith(ending)


def marks(*numbers):
    return [str(Draw(number, 0)) for number in numbers]


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"name": [0], "label": "A"}, "needs the columns id and label; it has name, label"),
        ({"id": [0], "note": "A"}, "needs the columns id and label; it has id, note"),
        ({"id": [0, 0], "label": "AB"}, "line 3: the id 0 has two different labels"),
        ({"id": "xy", "label": "AB"}, "has no label for these rows: its ids are x, y"),
        ({"id": [0], "correct": [1]}, "must give each question's right option, in a column named label"),
        ({"id": [0], "Gold": [""]}, "holds no label yet: fill in its column Gold"),
        ({"id": [0, 1], "label": "AB", "drawn": [*marks(1), "x"]}, "line 3: its drawn was changed"),
        ({"id": [0, 1], "label": "AB", "drawn": marks(2, 4)}, "lacks draw 1, 3. Leaving out hard rows"),
        ({"id": [0, 9], "label": "AB", "drawn": marks(1, 2)}, "such as 9. It was drawn from other rows"),
    ],
)
def test_each_fault_of_a_key_is_named(columns, said, tmp_path):
    key = write_csv(tmp_path / "key.csv", [list(columns), *zip(*columns.values(), strict=True)])
    with pytest.raises(LlmcalError, match=f"key.csv.*{said}"):
        llmcal.load_scores(planted_scores(4), answer_key=key)


def test_a_key_s_stray_ids_and_skipped_rows_are_counted(tmp_path):
    key = write_csv(tmp_path / "key.csv", [["id", "label"], *([name, "B"] for name in (1, 5, 6, 7, 8))])
    with pytest.warns(
        LlmcalWarning, match=r"key.csv: 4 of its ids match no question to label, such as 5, 6, 7\D"
    ):
        assert llmcal.load_scores(planted_scores(2).without_labels(), answer_key=key).labels[1] == 1
    rows = zip(["3.0", "00", 1, 2], ["C", "", "B", ""], marks(1, 2, 3, 4), strict=True)
    sheet = write_csv(key, [["id", "label", "drawn"], *rows])
    with pytest.warns(
        LlmcalWarning, match=r"key.csv: 1 row.s. are blank, though later ones are filled \(line 3\)"
    ):
        scores = llmcal.load_scores(Scores.from_logits(np.eye(4)), answer_key=sheet)
    assert scores.labels.tolist() == [-1, 1, -1, 2]
    assert scores.features["skipped"].tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("column", "answers", "said"),
    [
        ("correct", None, "line 2: correct is 'cat': write true or false, or 1 or 0"),
        ("label", None, "no answers to mark against .*key.csv. Name their column with prediction_column="),
        (
            "label",
            ["1"] * 4,
            r"key.csv: the right answers \(cat\) and some given ones \(1\) are written in diff",
        ),
    ],
)
def test_labels_that_cannot_mark_a_confidence_are_refused(column, answers, said, tmp_path):
    key = write_csv(tmp_path / "key.csv", [["id", column], *([row, "cat"] for row in range(4))])
    scores = Scores.from_confidence([0.7] * 4)
    with pytest.raises(LlmcalError, match=said):
        llmcal.load_scores(scores.with_features(answer=answers) if answers else scores, answer_key=key)


@pytest.mark.parametrize("draw", [Draw(3, 7), Draw(12, 0, 0.05, 0.25)])
def test_a_draw_s_mark_is_read_back_in_any_case_and_spacing(draw):
    assert Draw.read(f" {draw} ".upper().replace(" ", "  ")) == draw
    assert Draw.read(None) is None


def test_a_row_s_lot_follows_its_id_its_seed_and_one_of_several_tasks():
    assert lots(None, [1, 2], 0)[1] == lots(None, [2], 0)[0] != lots(None, [2], 1)[0]
    assert len(set(lots("abab", [1, 1, 2, 2], 0))) == 4


def test_a_spreadsheet_may_change_a_text_s_looks_but_not_its_words():
    assert is_same_text("it’s  LATE", "It's late") and is_same_text("02-Jan", "1/2")
    assert is_same_text("word" * 300, "word" * 400)
    assert not is_same_text("pay 10 now", "pay 20 now") and not is_same_text("late", "LAKE")
