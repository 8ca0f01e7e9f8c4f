"""Questions from a user's own file, which needs no task definition."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from llmcal.data.columns import (
    EXPORTED,
    SPELLED,
    are_several,
    first_cell,
    flag_rejected,
    has_verdicts,
    label_texts,
    refuse_rivals,
)
from llmcal.data.grids import Reformatted
from llmcal.data.keys import DRAWN, LABEL
from llmcal.data.matching import READINGS
from llmcal.data.questions import (
    Choices,
    ColumnUse,
    Question,
    Row,
    from_cells,
    from_right_and_wrong,
    is_other,
    merged,
    reads_answers,
    shuffled,
    text_of,
    with_answers,
)
from llmcal.data.reading import InMemory, NoHeaderError, read_table
from llmcal.data.table import Roles, Table, caseless, cell_text, column_key, is_plain_number, structured
from llmcal.data.writing import written_texts
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.record.prompts import MAX_OPTIONS, option_name
from llmcal.settings import TaskSettings

# The well-known names for each role. A later group counts only if no earlier name is there.
QUESTION = (
    ("question", "text"),
    ("question_stem", "input", "prompt", "query", "sentence", "goal"),
    ("data.text", "messages"),
)
OPTION_LIST = ("choices", "options"), ("question.choices", "target_scores", "endings", "answers")
ANSWER = (
    ("answer", "label", "answerkey", "answer_key", "correct_answer"),
    ("gold", "target", "answer_idx", "answer_index", "category", "class", "intent", "sentiment"),
    EXPORTED,
)
CONTEXT = ("passage", "context", "article", "paragraph", "story", "premise")
RIGHT = ("correct_answer", "best_answer", "right_answer")
WRONG = re.compile(r"(incorrect_answer|wrong_answer|distractor)s?_?\d*")
LETTERED = re.compile(r"(?:(?:option|choice|answer)_?|op)?([a-z])")
NUMBERED = re.compile(r"(?:option|choice|ans|sol|ending)_?([0-9]{1,3})")

REVEALING = re.compile("answer|annotat|expla|rationale|solution|analysis|reasoning|justif")

# Given the labels in a file, returns the model's own if it is a classifier whose labels should be used.
ModelLabels = Callable[[list[str]], list[str] | None]


@dataclass
class Layout:
    """The key of the column in each role."""

    question: str
    options: list[str] = field(default_factory=list)  # one for each option, or one that lists them
    answer: str | None = None
    context: list[str] = field(default_factory=list)
    id: str | None = None
    group: str | None = None

    @property
    def right_comes_first(self) -> bool:
        """The right answer's column is itself the first option, and the others hold wrong answers."""
        return len(self.options) > 1 and self.answer == self.options[0]

    @property
    def roles(self) -> Roles:
        return {
            "context": self.context,
            "question": [self.question],
            "options": self.options,
            "answer": [self.answer],
            "id": [self.id],
            "group": [self.group],
        }

    @property
    def used(self) -> list[str | None]:
        return [key for keys in self.roles.values() for key in keys]


def open_table(path: str | InMemory, settings: TaskSettings, also: str | None = None) -> Table:
    """`also` is one more name that the question's column may have."""
    if settings["no_header"]:
        return read_table(path, None)
    # All names are tried at once. Else a row whose label is `question` could outrank the header `sentence`.
    given = settings["question_column"]
    names = [given] if given else [*QUESTION[0], *filter(None, [also])]
    wanted = set(map(column_key, names if given else chain(names, *QUESTION)))
    wanted |= {key.partition(".")[0] for key in wanted}
    try:
        return read_table(path, wanted.intersection, f"a column named {' or '.join(names)}")
    except NoHeaderError as error:
        advice = "Name the question's column with --question-column. If it has no header, pass --no-header"
        raise NoHeaderError(f"{error}. {advice}") from None


def find_layout(table: Table, settings: TaskSettings) -> Layout:
    layout = _by_position(table, settings) if settings["no_header"] else _by_name(table, settings)
    if settings["context_columns"] is not None:
        layout.context = [table.required(name, "--context-columns") for name in settings["context_columns"]]
    else:
        layout.context = [key for key in table.names if key in CONTEXT and key not in layout.used]
    if settings["no_header"] and layout.answer and layout.question == "1" and _starts_with_labels(table):
        raise LlmcalError(
            f"{table.path} seems to start with its labels, but --no-header takes the first column for the "
            "question. Add a header row that names the columns label and text, and leave that flag out"
        )
    if settings["no_header"] and not settings["option_columns"]:
        layout.options = [key for key in layout.options if key not in layout.context]
    if reads_answers(settings) and layout.answer in [layout.question, *layout.context]:
        header = table.names[str(layout.answer)]
        raise LlmcalError(f"{table.path}: {header} holds the answers, so it cannot go into the prompt")
    return layout


def _by_name(table: Table, settings: TaskSettings) -> Layout:
    question = table.find(settings["question_column"], QUESTION, "--question-column")
    if not question:
        raise LlmcalError(f"{table.path} has {table.listing}: name the question with --question-column")
    layout = Layout(table.column([f"{question}.stem"]) or _users_turn(table, question) or question)
    layout.id, layout.group = table.id_column(settings["id_column"], [["id"]]), table.column(["task"])
    has_options = not settings["labels"] and settings["style"] != "open"
    if has_options and settings["option_columns"]:
        layout.options = [table.required(name, "--option-columns") for name in settings["option_columns"]]
    elif has_options and (right_and_wrong := _right_and_wrong(table)):
        layout.options, layout.answer = right_and_wrong, right_and_wrong[0]
        return layout
    elif has_options:
        taken = {layout.question, layout.id, column_key(settings["answer_column"] or "")}
        layout.options = _option_columns(table, taken)
    if not reads_answers(settings) or (layout.options == ["target_scores"] and not settings["answer_column"]):
        return layout
    names = [ANSWER[0], (*ANSWER[1], "answers")] if settings["style"] == "open" else list(ANSWER)
    if has_verdicts(table):
        names = [EXPORTED, ("answer",)]
    layout.answer = table.find(settings["answer_column"], names, "--answer-column")
    if layout.answer and not settings["answer_column"]:
        refuse_rivals(table, layout.answer, {*ANSWER[0], *ANSWER[1], *LABEL[1]}, "--answer-column")
    if layout.answer in layout.options[1:]:
        layout.options = [layout.answer, *(key for key in layout.options if key != layout.answer)]
    return layout


def _users_turn(table: Table, key: str) -> str | None:
    """Returns the field of the user's turn, if all chats have the same roles and the user speaks once."""
    role = table.column([f"{key}.role"])
    first, *others = table.cells(role) if role else [None]
    if isinstance(first, list) and first.count("user") == 1 and all(roles == first for roles in others):
        return table.column([f"{key}.{first.index('user')}.content"])
    return None


def _by_position(table: Table, settings: TaskSettings) -> Layout:
    """Without a header, the question comes first and the answer last. Flags name columns by number."""
    keys = list(table.names)
    layout = Layout(table.required(settings["question_column"] or "1", "--question-column"))
    layout.id = table.id_column(settings["id_column"], [])
    ends_in_letters = all(re.fullmatch("[A-Za-z]", text) for text in table.texts(keys[-1]))
    last = table.required(settings["answer_column"] or keys[-1], "--answer-column")
    layout.answer = last if reads_answers(settings) else None
    if settings["option_columns"]:
        layout.options = [table.required(name, "--option-columns") for name in settings["option_columns"]]
    elif not settings["labels"] and settings["style"] != "open":
        answer = last if ends_in_letters or reads_answers(settings) else None
        layout.options = [key for key in keys if key not in (layout.question, answer, layout.id)]
    return layout


def _starts_with_labels(table: Table) -> bool:
    """Rows that open with one of a few words and end in no such word, whichever separator was found."""
    rows = [re.findall(r"\w+", " ".join(map(cell_text, cells.values()))) or [""] for _, cells in table.rows()]
    firsts, lasts = ({words[end] for words in rows} for end in (0, -1))
    is_one_word = all(re.match(r"[\w-]+([;|\t,]|$)", text) for text in table.texts("1"))
    return is_one_word and 2 * len(firsts) <= len(rows) < 2 * len(lasts)


def _right_and_wrong(table: Table) -> list[str]:
    wrong = [key for key in table.names if WRONG.fullmatch(key)]
    right = table.column(RIGHT, "--answer-column") if wrong else None
    return [right, *wrong] if right else []


def _option_columns(table: Table, taken: set[str | None]) -> list[str]:
    if listed := table.column(OPTION_LIST[0], "--option-columns"):
        return [listed]
    by_place: dict[int, str] = {}
    for key in table.names:
        match = LETTERED.fullmatch(key) or NUMBERED.fullmatch(key)
        if not match or key in taken or not table.column([key]):
            continue
        place = int(match[1]) if match[1].isdecimal() else ord(match[1]) - ord("a") + 1
        if by_place.setdefault(place, key) != key:
            raise LlmcalError(f"{table.path} has both {by_place[place]} and {key}: use --option-columns")
    if len(by_place) < 2:
        listed = table.column(OPTION_LIST[1], "--option-columns")
        return [listed] if listed else []
    keys = [by_place[place] for place in sorted(by_place)]
    if min(by_place) > 1 or max(by_place) - min(by_place) >= len(by_place):
        raise LlmcalError(
            f"{table.path}: the option columns {first_few(table.headers(keys))} have a gap. If those are "
            f"all, pass --option-columns {table.quoted(keys)}"
        )
    return keys


@dataclass(frozen=True)
class QuestionFile:
    table: Table
    layout: Layout
    questions: list[Question]
    labels: list[str] | None  # of a classification task

    @property
    def columns(self) -> ColumnUse:
        prose = [key for key in _spare_columns(self.table, self.layout) if _holds_sentences(self.table, key)]
        flag = f"--context-columns {self.table.quoted([*self.layout.context, prose[0]])}" if prose else ""
        return ColumnUse.of(self.table, self.layout.roles, flag)


def to_questions(
    table: Table, settings: TaskSettings, model_labels: ModelLabels | None = None, *, merges: bool = True
) -> QuestionFile:
    if {"id", DRAWN} <= table.names.keys() and not table.typed:  # a sheet that `llmcal label` wrote
        table.columns = {key: written_texts(table, key) for key in table.columns}
    layout, labels = find_layout(table, settings), settings["labels"]
    if not layout.answer and layout.options != ["target_scores"]:  # those mark the right option themselves
        settings = settings | {"unlabelled": True}
    if layout.answer:
        flag_rejected(table, layout.answer)
    if not layout.options and layout.answer:
        _name_classes(table, layout.answer, settings)
        _refuse_unused_options(table, layout, layout.answer)
    if not layout.options and not labels and settings["style"] != "open":
        labels = _find_labels(table, layout, settings, model_labels)
    rows = _rows(table, layout, labels)
    column = table.quoted([layout.answer] if layout.answer else [])
    questions = merged(table, rows, with_answers(table, rows, settings, labels, column), merges)
    if layout.right_comes_first:
        questions = [shuffled(question) for question in questions]
    file = QuestionFile(table, layout, questions, labels)
    for notice in _notices(file):
        warn(f"{table.path}: {notice}")
    return file


def _rows(table: Table, layout: Layout, labels: list[str] | None) -> list[Row]:
    """Reads each row's question and options. A row that cannot be read becomes a problem of the table."""

    def text(key: str, may_be_empty: bool = False) -> str:
        return text_of(cells[key], f"its {table.names[key]}", may_be_empty)

    # A choice of sentences may have no stem, but then no row has.
    stemless = bool(layout.options) and not any(table.texts(layout.question))
    rows, others = [], table.kept([*layout.used, DRAWN])
    for position, (number, cells) in enumerate(table.rows()):
        try:
            stem, options = text(layout.question, stemless), [cells[key] for key in layout.options]
            if layout.right_comes_first:
                listed = from_right_and_wrong(options[0], options[1:])
            else:
                listed = from_cells(options) if options else Choices(labels or [])
            name = text(layout.id) if layout.id else str(position)
            group = text(layout.group) if layout.group else None
        except LlmcalError as error:
            table.problems.append((number, str(error)))
            continue
        context = {key: _passage(cells[key]) for key in layout.context}
        columns = {header: texts[position] for header, texts in others.items()}
        question = Question(name, stem, listed.texts, group=group, context=context, columns=columns)
        rows.append(Row(number, question, listed, cells.get(layout.answer or "")))
    return rows


def _spare_columns(table: Table, layout: Layout) -> list[str]:
    """Returns the unused columns, except any whose name says that it may give the answer away."""
    return [key for key in table.unused([*layout.used, DRAWN]) if not REVEALING.search(key)]


def _holds_sentences(table: Table, key: str) -> bool:
    texts = [_passage(cell) for cell in table.cells(key) if isinstance(cell, str | list)]
    return 2 * sum(text.count(" ") >= 2 for text in texts) > len(table)


def _passage(cell: Any) -> str:
    """Some data sets keep a passage as a list of its sentences, or under a name."""
    if isinstance(cell, list | dict):
        return "\n".join(map(_passage, cell.values() if isinstance(cell, dict) else cell))
    return cell_text(cell)


def _notices(file: QuestionFile) -> list[str]:
    table, questions, notices = file.table, file.questions, []
    labels = {question.label for question in questions}
    if len(questions) >= 5 and len(labels) == 1 and (place := labels.pop()) is not None and place >= 0:
        notices.append(
            f"every right answer is option {option_name(place)}, so a bias to that position looks like "
            "knowledge: mix the answers"
        )
    if twins := [q.id for q in questions if not file.labels and len(set(q.options)) < len(q.options)]:
        notices.append(
            f"an option is repeated in the questions with ids {first_few(twins)}. The copies share its "
            "probability"
        )
    cells = chain(*(table.cells(key) for key in file.layout.used if key and table.worksheet))
    if lost := [cell.coordinate for cell in cells if isinstance(cell, Reformatted)]:
        notices.append(
            f"the cells {first_few(lost, 12)} are read as their bare values, without the format that the "
            "sheet shows, such as $5.00 or 1/3. Save the sheet as CSV to keep that"
        )
    if file.layout.answer == "answer" and has_verdicts(table) and "label" in table.unused(file.layout.used):
        notices.append(
            "each row accepts or rejects its label, which is left out of the prompt: pass --context-columns "
            f"{table.quoted([*file.layout.context, 'label'])}"
        )
    answers = defaultdict(set)
    for question in questions:
        if question.label is not None:
            answers[question.group, question.key].add(question.right_option)
    if clashes := sum(len(found) > 1 for found in answers.values()):
        spare = _spare_columns(table, file.layout)
        wordy = [key for key in spare if not "".join(table.texts(key)).isdecimal()]
        flag = f"--context-columns {table.quoted([*file.layout.context, *wordy])}"
        hint = f". If the answer depends on a column that is left out, pass {flag}" if wordy else ""
        notices.append(f"{clashes} prompt(s) stand in several rows with different answers{hint}")
    return notices


def _name_classes(table: Table, key: str, settings: TaskSettings) -> None:
    """Put a file's own names in place of its classes' numbers, unless --labels gives them other names."""
    names, given = table.class_names.get(key, []), set(map(caseless, settings["labels"] or ()))
    are_given = all(caseless(name) in given or is_other(name, settings) for name in names)
    if names and (are_given or not given):
        by_number = dict(enumerate(names))
        table.columns[key] = [by_number.get(cell, cell) for cell in table.cells(key)]


def _refuse_unused_options(table: Table, layout: Layout, answer: str) -> None:
    """Answers that are letters mean nothing without the options that they refer to."""
    for key in _spare_columns(table, layout):
        if not isinstance(first_cell(table, key), list):
            continue
        rows = zip(label_texts(table.cells(answer)), map(structured, table.cells(key)), strict=True)
        named = [READINGS["letter"](text, tuple(listed)) for text, listed in rows if isinstance(listed, list)]
        if 2 * named.count(None) < len(named):
            header = table.quoted([key])
            raise LlmcalError(
                f"{table.path}: its answers are letters, and {header} lists as many texts. If those are the "
                f"options, pass --option-columns {header}, and else --context-columns {header}"
            )


def _find_labels(
    table: Table, layout: Layout, settings: TaskSettings, of_model: ModelLabels | None
) -> list[str] | None:
    """Returns the labels of a file that has no options, or None if its questions are open."""
    written = Counter(label_texts(table.cells(layout.answer)) if layout.answer else [])
    spellings: dict[str, str] = {}
    for label, _ in written.most_common():
        spellings.setdefault(caseless(label), label)
    labels = [spellings[key] for key in sorted(spellings) if key and not is_other(key, settings)]
    if layout.answer and not any(written):
        raise LlmcalError(
            f"{table.path}: the column {table.names[layout.answer]} is empty. For questions without answers, "
            "use `llmcal predict`"
        )
    if of_model and (known := of_model(labels)):
        return [spellings.get(caseless(label), label) for label in known]
    if names := table.class_names.get(layout.answer or ""):
        return [name for name in names if not is_other(name, settings)]
    words = [label for label in labels if len(label) > 1 and not re.fullmatch(r"-?[\d.]+", label)]
    # One stray word among A, B and C does not make them the names of classes.
    are_codes = not words or (len(words) == 1 and {"a", "b"} <= spellings.keys())
    are_repeated = 2 * len(labels) <= len(table) - written[""]
    is_instructed = settings["question_column"] or settings["instruction"]
    classifying = layout.question == "text" or is_instructed or are_repeated
    single = [label for label in labels if not SPELLED.match(label) and not are_several(label, written)]
    if classifying and not are_codes and 2 <= len(single) <= MAX_OPTIONS:
        _refuse_look_alikes(table, single)
        listed = first_few(single, 20)
        warn(f"the labels come from {table.path}: {listed}. Give --labels to catch misspelt ones")
        return single
    unused = table.unused(layout.used)  # a sheet's `drawn` is among these, so a sheet is never open
    letters = all(len(label) == 1 for label in labels)
    if layout.question == "question" and not (unused or are_repeated or letters or settings["style"]):
        warn(f"{table.path} has no options, so the model writes its own answers (--style open)")
        return None
    advice = _no_options(table, labels, _spare_columns(table, layout))
    if not layout.answer:
        advice += ". If a column holds the right answers, name it with --answer-column"
    raise LlmcalError(advice)


def _no_options(table: Table, labels: list[str], spare: list[str]) -> str:
    """Only a list, or two or more columns of text, can hold options."""
    lists = [key for key in spare if isinstance(first_cell(table, key), list)]
    texts = [key for key in spare if not is_plain_number(cell_text(first_cell(table, key)))]
    held = lists[:1] or (texts if 2 <= len(texts) <= 10 else [])
    columns = f"as in --option-columns {table.quoted(held)}" if held else "with --option-columns"
    if labels and all(re.fullmatch("[A-Za-z]", label) for label in labels) and not held:
        return f"{table.path} has no options. If its questions list them, pass --labels {','.join(labels)}"
    numbered = labels and all(label.isdecimal() for label in labels)
    order = f", in the order of its numbers ({first_few(labels)})," if numbered else ""
    return (
        f"{table.path} has no options. If its columns hold them, name those, {columns}. For a "
        f"classification, list the labels' names{order} with --labels. For answers in the model's own words, "
        "pass --style open"
    )


def _refuse_look_alikes(table: Table, labels: list[str]) -> None:
    bare = [unicodedata.normalize("NFKC", caseless(label)).rstrip(".,;:!") for label in labels]
    counts = Counter(bare)
    if twins := [repr(label) for label, key in zip(labels, bare, strict=True) if counts[key] > 1]:
        raise LlmcalError(
            f"{table.path}: the labels {first_few(twins)} look alike. Mend them, or give --labels"
        )
