"""Task definitions: their YAML format, the built-in ones, and the questions that they map from rows."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from jinja2 import TemplateSyntaxError, Undefined
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from llmcal.data.questions import (
    CLOZE_PROMPT,
    LETTER_PROMPT,
    Choices,
    Question,
    Row,
    merged,
    option_problem,
    reads_answers,
    with_answers,
)
from llmcal.data.reading import from_columns, read_settings, read_table
from llmcal.data.table import Table, cell_text, column_key, structured
from llmcal.errors import LlmcalError, first_few, first_line, suggestion, warn
from llmcal.keywords import as_list
from llmcal.record.files import PathLike
from llmcal.record.prompts import SANDBOX, compiled
from llmcal.settings import AnswerFormat, Style, TaskSettings

CommaList = Annotated[list[str], BeforeValidator(as_list)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Cells = dict[str, Any]


class TaskDefinition(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    about: str = ""
    dataset: str | None = None
    config: str | None = None
    subjects: CommaList = []  # configs of the data set, each a task of its own
    split: str = "test"
    shots_split: str | None = None
    file: str | None = None
    id: str | None = None
    question: str = "question"
    options: str | list[str] = "choices"
    labels: CommaList = []  # in place of `options`, where every question has the same
    answer: str = "answer"
    context: CommaList = []  # columns that go before the question
    answer_format: Annotated[AnswerFormat, AnyCase] | None = None
    cleaner: Literal["hellaswag"] | None = None
    shuffle: bool = False  # before lettering, where the right answer always comes first
    blank: str | None = None
    style: Annotated[Style, AnyCase] = "letter"
    instruction: str = ""
    description: str = ""
    letter_prompt: str = LETTER_PROMPT
    cloze_prompt: str = CLOZE_PROMPT  # in open style too
    shot_separator: str = "\n\n"
    stops: list[str] = []  # what ends an open answer
    grading: Literal["match", "exact", "exact_without_articles"] = "match"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.dataset) == bool(self.file):
            raise ValueError("give either `dataset` or `file`")
        options = [self.options] if isinstance(self.options, str) else self.options
        prompts = [self.description, self.letter_prompt, self.cloze_prompt]
        for source in [self.id or "", self.question, self.answer, *options, *prompts]:
            try:
                compiled(source)
            except TemplateSyntaxError as error:
                raise ValueError(f"the template {source!r} is not valid: {error.message}") from error
        for key in ("letter_prompt", "cloze_prompt"):
            if "question" not in getattr(self, key):
                raise ValueError(f"{key} must hold {{{{ question }}}}")
        return self


def read_definition(path: Path) -> TaskDefinition:
    try:
        definition = TaskDefinition.model_validate(read_settings(path))
    except ValidationError as error:
        raise LlmcalError(f"{path}: " + "; ".join(map(_explained, error.errors()[:10]))) from error
    if not definition.file:
        return definition
    return definition.model_copy(update={"file": str(path.parent / definition.file)})


def _explained(fault: Any) -> str:
    key = ".".join(map(str, fault["loc"][:2]))
    if fault["type"] == "extra_forbidden":
        return f"unknown key {key}{suggestion(key, TaskDefinition.model_fields)}"
    cause = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(fault["input"], str):
        cause += f", not {fault['input'][:40]!r}"
    return f"{key}: {cause}" if key else cause


def expand(name: str, definition: TaskDefinition) -> dict[str, TaskDefinition]:
    """Returns the tasks that a definition stands for: itself, or one for each subject."""
    tasks = {}
    for subject in definition.subjects:
        tasks[f"{name}_{subject}"] = definition.model_copy(update={"config": subject, "subjects": []})
    return tasks or {name: definition}


@cache
def built_in() -> dict[str, TaskDefinition]:
    paths = sorted(Path(str(files("llmcal.tasks"))).glob("*.yaml"))
    return {path.stem: read_definition(path) for path in paths}


def find_built_in(name: str) -> dict[str, TaskDefinition]:
    known = dict(built_in())
    for group, definition in built_in().items():
        known |= expand(group, definition)
    if name.lower() not in known:
        raise LlmcalError(
            f"unknown task {name}{suggestion(name, known)}; `llmcal tasks` lists them. If "
            f"lm-evaluation-harness has it, ask for lm-eval:{name}"
        )
    return expand(name.lower(), known[name.lower()])


def read_splits(
    name: str, definition: TaskDefinition, wanted: Sequence[str | None], data_dir: PathLike | None
) -> dict[str, Table]:
    """Reads those of the wanted splits that exist. Local copies are laid out as the Hub serves them."""
    if definition.file:
        named, needs = keys_named(definition.question), f"the columns that {definition.question!r} names"
        return {definition.split: read_table(definition.file, named.intersection, needs)}
    source = local_copy(name, str(definition.dataset), data_dir) if data_dir else str(definition.dataset)
    import datasets

    try:
        splits = datasets.load_dataset(source, definition.config)
    except Exception as error:  # the Hub client and each file format have errors of their own
        cause = first_line(error).rstrip(".")
        if not data_dir:
            cause += f". If the Hub is unreachable, use --data-dir DIR with DIR/{definition.dataset}"
        raise LlmcalError(f"cannot load {source} for {name}: {cause}") from error
    if definition.split not in splits:
        raise LlmcalError(f"{source} has no split {definition.split} for {name}; it has {first_few(splits)}")
    return {
        split: from_columns(f"{source} ({split})", list(rows.to_dict().items()), first_row=0)
        for split, rows in splits.items()
        if split in wanted
    }


def local_copy(name: str, dataset: str, data_dir: PathLike) -> str:
    """Returns the folder that stands for a task's data set on the Hub."""
    if not (folder := Path(data_dir, dataset)).is_dir():
        raise LlmcalError(f"{name} needs the folder {folder}; without --data-dir it comes from the Hub")
    return str(folder)


def with_a_choice(name: str, questions: list[Question]) -> list[Question]:
    """Leaves out a published benchmark's questions with a single option, which its users cannot mend."""
    if single := [question.id for question in questions if len(question.options) == 1]:
        warn(
            f"{name}: {len(single):,} question(s) have one option, and are left out (ids {first_few(single)})"
        )
    return [question for question in questions if len(question.options) != 1]


def keys_named(source: str) -> set[str]:
    """Returns the columns that a definition's field may name, as a whole or by a word of its template."""
    return {column_key(word) for word in (source, *re.findall(r"\w+", source))}


def mapped_questions(
    table: Table,
    definition: TaskDefinition,
    context: Sequence[str],
    settings: TaskSettings,
    *,
    verbatim: bool,
) -> list[Question]:
    """`verbatim` keeps the whitespace around text, as lm-evaluation-harness does."""
    answers = (settings["unlabelled"] and settings["answer_column"]) or definition.answer
    rows = []
    for position, (number, cells) in enumerate(named_rows(table)):
        try:
            name = cell_text(field_of(definition.id, cells)) if definition.id else str(position)
            text, options = _question_and_options(definition, cells, verbatim)
            values = {column: _json_value(field_of(column, cells)) for column in context}
            answer = field_of(answers, cells) if reads_answers(settings) else None
            rows.append(Row(number, Question(name, text, options, context=values), Choices(options), answer))
        except Exception as error:  # a user's template can raise anything
            table.problems.append((number, first_line(error)))
    return with_a_choice(str(table.path), merged(table, rows, with_answers(table, rows, settings, None)))


def _question_and_options(definition: TaskDefinition, cells: Cells, verbatim: bool) -> tuple[str, list[str]]:
    is_open = definition.style == "open"
    values = [field_of(definition.question, cells)]
    if not is_open:
        values += _options(definition.labels or definition.options, cells)
    if any(value is None or isinstance(value, list | dict) for value in values):
        raise LlmcalError("its question or an option is null, or is not text")
    as_text: Callable[[Any], str] = str if verbatim else cell_text
    text, *options = map(_hellaswag if definition.cleaner else as_text, values)
    if not verbatim:
        while options and not options[-1]:
            options.pop()
        if not (text and all(options)):
            raise LlmcalError("its question or an option is empty")
    is_left_out = verbatim and len(options) == 1  # by `with_a_choice`
    if not is_open and not is_left_out and (problem := option_problem(options)):
        raise LlmcalError(problem)
    return text, options


def named_rows(table: Table) -> list[tuple[int, Cells]]:
    """Returns the rows with each cell under two names: its header as written, and its key."""
    return [
        (number, {table.names[key]: cell for key, cell in cells.items()} | cells)
        for number, cells in table.rows()
    ]


@cache
def _expression(source: str) -> Callable[[Cells], Any]:
    match = re.fullmatch(r"\{\{((?:(?!\{\{).)*)\}\}", source.strip(), re.DOTALL)
    return SANDBOX.compile_expression(match[1], undefined_to_none=False) if match else compiled(source).render


def field_of(source: str, row: Cells) -> Any:
    """Evaluates a column's name (dotted if it is nested), one `{{ expression }}`, or a template of text."""
    if "{{" in source or "{%" in source:
        value = _expression(source)(row)
        return str(value) if isinstance(value, Undefined) else value  # str() raises, naming what is missing
    value = row
    for name in [source] if source in row else source.split("."):
        if isinstance(value, list):
            value = {str(place): item for place, item in enumerate(value)}
        if not isinstance(value, dict) or (name not in value and column_key(name) not in value):
            raise LlmcalError(f"it has no column {source}")
        value = value[name if name in value else column_key(name)]
    return value


def _options(source: str | list[str], row: Cells) -> list[Any]:
    if isinstance(source, list):
        return [field_of(item, row) if "{{" in item else item for item in source]
    options = structured(field_of(source, row))
    if not isinstance(options, list | tuple):
        raise LlmcalError(
            f'{source} is not a list; for columns write options: ["{{{{ a }}}}", "{{{{ b }}}}"]'
        )
    return list(options)


def _json_value(value: Any) -> Any:
    """A template may index a list or an object. Anything else is text."""
    return value if isinstance(value, list | dict | bool) else cell_text(value)


def _hellaswag(text: str) -> str:
    """HellaSwag's WikiHow part has bracketed headings, which lm-evaluation-harness takes out."""
    sentences = ". ".join(text.strip().split(" [title]"))
    return re.sub(r"\[[^\]\n]*\]", "", sentences).replace("  ", " ")
