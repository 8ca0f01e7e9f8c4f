"""The usual shapes of a file of questions, each judged by what `preview` says that the model will see."""

import json

import datasets
import openpyxl
import pandas as pd
import pytest

import llmcal
from llmcal import LlmcalError, LlmcalWarning
from tests.helpers import RANDOM_MODEL, allowing, read_lines, write_csv, write_lines

pytestmark = [*RANDOM_MODEL, allowing("the labels come from")]
ROWS = [("Which swims?", ["owl", "cod", "ant"], 1), ("Which is hot?", ["sun", "ice", "fog"], 0)]
ROWS += [("Which has keys?", ["cup", "hat", "piano"], 2)]


def lines(make):
    return "\n".join(
        line if isinstance(line, str) else json.dumps(line) for line in (make(*row) for row in ROWS)
    )


def wrong(options, label):
    return [option for option in options if option != options[label]]


def arc(question, options, label):
    choices = [{"text": text, "label": key} for text, key in zip(options, "CAB", strict=True)]
    return {"question": {"stem": question, "choices": choices}, "answerKey": "CAB"[label]}


def big_bench(question, options, label):
    return {"input": question, "target_scores": {text: int(text == options[label]) for text in options}}


FRAME = pd.DataFrame(ROWS, columns=["question", "choices", "answer"])
SHAPES = {
    "arc.jsonl": lines(arc),
    "big_bench.json": json.dumps({"name": "quiz", "examples": [big_bench(*row) for row in ROWS]}),
    **{f"pandas_{orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "index", "split")},
    "lettered.jsonl": lines(
        lambda q, o, i: {
            "question": q,
            "options": [f"({x}){t}" for x, t in zip("ABC", o, strict=True)],
            "label": "ABC"[i],
        }
    ),
    "numpy.csv": "question,choices,answer\n" + lines(lambda q, o, i: f"{q},{str(o).replace(',', '')},{i}"),
    "hub.csv": "question,choices,answerKey\n"
    + lines(
        lambda q, o, i: (
            f"{q},\"{{'text': array({o}, dtype=object), "
            f"'label': array(['A', 'B', 'C'], dtype=object)}}\",{'ABC'[i]}"
        )
    ),
}
SHUFFLED = {
    "columns.csv": "question,correct_answer,distractor1,distractor2\n"
    + lines(lambda q, o, i: ",".join([q, o[i], *wrong(o, i)])),
    "joined.csv": "Question,Best Answer,Incorrect Answers\n"
    + lines(lambda q, o, i: f"{q},{o[i]},{'; '.join(wrong(o, i))}"),
}


def saved(tmp_path, name, text):
    (path := tmp_path / name).write_text(text, encoding="utf-8")
    return path


def assert_read(rows):
    assert [(row["options"], row["label"]) for row in rows] == [row[1:] for row in ROWS]
    assert rows[0]["prompt"] == "Question: Which swims?\nA. owl\nB. cod\nC. ant\nAnswer:"


@pytest.mark.parametrize("name", SHAPES)
def test_well_known_shapes_need_no_flag(tmp_path, name):
    assert_read(llmcal.preview(saved(tmp_path, name, SHAPES[name])))


@pytest.mark.parametrize("name", SHUFFLED)
def test_right_and_wrong_answers_are_shuffled_by_seed(tmp_path, name):
    rows = llmcal.preview(path := saved(tmp_path, name, SHUFFLED[name]))
    assert [row["options"][row["label"]] for row in rows] == ["cod", "sun", "piano"]
    assert [sorted(row["options"]) for row in rows] == [sorted(options) for _, options, _ in ROWS]
    assert {row["label"] for row in rows} != {0}
    assert rows == llmcal.preview(path)


def test_a_file_without_a_header_needs_its_flag(tmp_path):
    path = saved(tmp_path, "q.csv", lines(lambda q, o, i: ",".join([q, *o, "ABC"[i]])))
    with pytest.raises(LlmcalError, match="no_header=True"):
        llmcal.preview(path)
    assert_read(llmcal.preview(path, no_header=True))


def test_a_class_named_like_a_column_does_not_make_its_row_the_header(tmp_path):
    rows = [["sentence", "label"], ["Why so?", "question"], ["Go.", "order"], ["Sit.", "order"]]
    shown = llmcal.preview(write_csv(tmp_path / "q.csv", rows), labels="order,question", unlabelled=True)
    assert [row["prompt"].split("Text: ")[1] for row in shown] == [f"{text}\nLabel:" for text, _ in rows[1:]]


def test_dotted_names_reach_nested_fields(tmp_path):
    path = saved(
        tmp_path, "q.jsonl", lines(lambda q, o, i: {"item": {"ask": q, "list": o}, "meta": {"key": o[i]}})
    )
    assert_read(
        llmcal.preview(path, question_column="item.ask", option_columns="item.list", answer_column="meta.key")
    )


def test_letters_stay_unless_every_option_has_its_own(tmp_path):
    path = write_lines(
        tmp_path / "q.jsonl", [{"question": "Who?", "options": ["A. Lincoln", "C. Dickens"], "label": "B"}]
    )
    assert llmcal.preview(path)[0]["options"] == ["A. Lincoln", "C. Dickens"]


@pytest.mark.parametrize(
    "texts", [['"open', "plain", 'shut"', "last"], ['"Hi" she said', "plain", "more", "last"]]
)
def test_quotes_in_a_plain_tsv_stay_text(tmp_path, texts):
    body = "".join(f"{text}\t{label}\n" for text, label in zip(texts, ["up", "down"] * 2, strict=True))
    rows = llmcal.preview(saved(tmp_path, "q.tsv", "text\tlabel\n" + body))
    assert [row["prompt"].split("Text: ")[1] for row in rows] == [f"{text}\nLabel:" for text in texts]


def test_a_tsv_that_a_spreadsheet_quoted(tmp_path):
    rows = llmcal.preview(saved(tmp_path, "q.tsv", 'text\tlabel\n"two\nlines ""here"""\tup\nplain\tdown\n'))
    assert 'Text: two\nlines "here"\n' in rows[0]["prompt"]


@pytest.mark.parametrize("column", ["passage", "Context"])
def test_a_passage_goes_before_the_question(tmp_path, column):
    records = [
        {column: text, "question": "Who?", "options": ["Al", "Bo"], "label": "A"}
        for text in ("Al won.", None)
    ]
    first, second = llmcal.preview(write_lines(tmp_path / "q.jsonl", records))
    assert first["prompt"].startswith(f"{column.capitalize()}: Al won.\nQuestion: Who?")
    assert second["prompt"].startswith("Question: Who?")


def test_one_prompt_with_several_labels_names_the_unused_column(tmp_path):
    rows = [
        ["question", "sentence", "label"],
        *(["Is it so?", f"Fact {i}", ["yes", "no"][i % 2]] for i in range(4)),
    ]
    path = write_csv(tmp_path / "pair.csv", rows)
    with pytest.warns(LlmcalWarning, match='context_columns="sentence"'):
        llmcal.preview(path)
    assert (
        "Sentence: Fact 0\nText: Is it so?" in llmcal.preview(path, context_columns="sentence")[0]["prompt"]
    )


def defined(tmp_path, prompt):
    write_lines(
        tmp_path / "d.jsonl", [{"story": None, "question": "Who?", "choices": ["Al", "Bo"], "answer": "B"}]
    )
    return llmcal.preview(saved(tmp_path, "t.yaml", f"file: d.jsonl\nletter_prompt: {json.dumps(prompt)}"))[
        0
    ]["prompt"]


def test_templates_take_any_column_and_each_option(tmp_path):
    assert (
        defined(tmp_path, "{{ story }}{{ question }} A. {{ options[0] }} B. {{ options[1] }}")
        == "Who? A. Al B. Bo"
    )


def test_a_letter_prompt_that_lacks_an_option_is_refused(tmp_path):
    with pytest.raises(LlmcalError, match="lacks the text of option B"):
        defined(tmp_path, "{{ story }}{{ question }} A. {{ options[0] }} or B?")


def test_twin_options_draw_a_notice(tmp_path):
    with pytest.warns(LlmcalWarning, match="option is repeated"):
        assert len(llmcal.preview(saved(tmp_path, "q.csv", "question,A,B,C,answer\nWhy?,so,so,no,C"))) == 1


def test_a_choice_of_sentences_needs_no_stem(tmp_path):
    path = saved(tmp_path, "q.csv", "question,A,B,answer\n,Cows fly.,Cows moo.,B\n,Ice melts.,Ice barks.,A")
    assert [row["label"] for row in llmcal.preview(path, style="cloze")] == [1, 0]


def test_cells_whose_format_is_lost_are_named(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["question", "A", "B", "answer"], ["How much?", 5, "ten", "A"]):
        workbook.active.append(row)
    workbook.active["B2"].number_format = '"$"0.00'
    workbook.save(tmp_path / "q.xlsx")
    with pytest.warns(LlmcalWarning, match="the cells B2"):
        llmcal.preview(tmp_path / "q.xlsx")


def test_half_of_an_emoji_is_refused_by_its_line(tmp_path, cli):
    records = [
        {"text": text, "label": label}
        for text, label in (("fine", "up"), ("cut \ud83d", "down"), ("so", "down"))
    ]
    assert "line 2" in cli("preview", "--task", write_lines(tmp_path / "q.jsonl", records), status=1).err


def test_preview_prints_the_prompts_and_the_columns_and_writes_them(tmp_path, cli):
    path = saved(tmp_path, "q.csv", "question,A,B,answer,source\nWhy\x1b[2J?,so,no,B,web")
    printed = cli("preview", "--task", path).out
    assert "no role to source" in printed and "right B. no" in printed and "\x1b" not in printed
    cli("preview", "--task", path, "--out", tmp_path / "p.jsonl")
    assert read_lines(tmp_path / "p.jsonl")[0].keys() >= {"id", "prompt", "options", "label"}


SHARED = {
    "stem.jsonl": [1, 0, 2],
    "target_scores.json": [0, 1, 2],
    "numpy_list.csv": [1, 0, 2],
    "no_stem.csv": [1, 2, 0],
}
SHARED_SIZES = {
    "quotes_merge.tsv": 5,
    "quotes_refused.tsv": 3,
    "right_and_wrong.csv": 4,
    "wrong_joined.csv": 3,
    "twin_options.csv": 3,
}


@allowing("is repeated", "different answers", "the cells", "leaves out context")
def test_the_shared_files(shared):
    def preview(name, **options):
        return llmcal.preview(shared / "inputs/questions" / name, **options)

    for name, labels in SHARED.items():
        assert [row["label"] for row in preview(name)] == labels, name
    for name, size in SHARED_SIZES.items():
        assert len(preview(name)) == size, name
    assert [row["label"] for row in preview("headerless.csv", no_header=True)] == [2, 0, 1, 3]
    assert "A. six" in preview("lettered_options.jsonl")[0]["prompt"]
    assert not any("None" in row["prompt"] for row in preview("null_passage.yaml"))
    assert all(
        option in row["prompt"] for row in preview("indexed_options.yaml") for option in row["options"]
    )
    for name in ("passage.jsonl", "context.csv"):
        assert preview(name)[0]["prompt"].startswith(name.partition(".")[0].capitalize() + ": ")
    assert "Sentence: " in preview("pair.tsv", context_columns="sentence")[0]["prompt"]
    with pytest.raises(LlmcalError, match="line 2"):
        preview("half_emoji.jsonl")


@pytest.mark.parametrize("labels", [None, "good,fair,bad", "low,middle,high"])
def test_a_class_label_keeps_the_names_that_datasets_stored(tmp_path, labels):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "fair", "good"])
    )
    datasets.Dataset.from_dict({"text": ["great", "so-so"], "label": [2, 1]}, features).to_parquet(
        tmp_path / "c.parquet"
    )
    renamed = labels == "low,middle,high"
    rows = llmcal.preview(tmp_path / "c.parquet", labels=labels, answer_format="index0" if renamed else None)
    assert [row["options"][row["label"]] for row in rows] == (
        ["high", "middle"] if renamed else ["good", "fair"]
    )


def test_an_unused_column_of_sentences_comes_with_its_flag(tmp_path):
    (path := tmp_path / "q.csv").write_text(
        "question,A,B,answer,support,year\nWho won?,Ann,Bo,A,Ann came in first,1999\n"
    )
    assert str(llmcal.preview(path).columns["q"]).endswith("pass --context-columns support")
