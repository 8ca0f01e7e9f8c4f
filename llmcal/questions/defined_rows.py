"""Questions from a task definition: fetch its rows, and map their fields."""

import random
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Undefined

from llmcal.errors import LlmcalError, first_few, first_line
from llmcal.questions.definition import TaskSpec
from llmcal.questions.task import Question, option_problem
from llmcal.record.prompts import SANDBOX, template
from llmcal.tabular.answers import answer_indexes
from llmcal.tabular.reading import Table, cell_text, column_key, read_table

Row = dict[str, Any]


def fetch_splits(name: str, spec: TaskSpec, data_dir: str | None) -> dict[str, Callable[[], Table]]:
    """A reader for each split. Local copies are laid out as the Hub serves them."""
    if file := spec.file:
        used = {column_key(word) for word in re.findall(r"\w+", spec.question)} | {column_key(spec.question)}
        expected = f"the columns that {spec.question!r} names"
        return {spec.split: lambda: read_table(file, lambda keys: not used.isdisjoint(keys), expected)}
    source = str(Path(data_dir, str(spec.dataset))) if data_dir else str(spec.dataset)
    if data_dir and not Path(source).is_dir():
        raise LlmcalError(f"{name} needs the folder {source}; without --data-dir it comes from the Hub")
    import datasets

    try:
        splits = datasets.load_dataset(source, spec.config)
    except Exception as error:  # the Hub client and each file format have errors of their own
        advice = (
            "" if data_dir else f". If the Hub is unreachable, use --data-dir DIR with DIR/{spec.dataset}"
        )
        raise LlmcalError(
            f"cannot load {source} for {name}: {first_line(error).rstrip('.')}{advice}"
        ) from error
    if spec.split not in splits:
        raise LlmcalError(f"{source} has no split {spec.split} for {name}; it has {first_few(splits)}")

    def reader(split: str) -> Callable[[], Table]:
        names = {column: column for column in splits[split].column_names}
        return lambda: Table(f"{source} ({split})", "row", names, list(enumerate(splits[split].to_list())))

    return {split: reader(split) for split in splits}


def to_questions(table: Table, spec: TaskSpec, *, verbatim: bool, labelled: bool = True) -> list[Question]:
    """`verbatim` keeps the whitespace around text, as lm-evaluation-harness does."""
    clean = _hellaswag if spec.cleaner else str if verbatim else cell_text
    questions, answers = [], []
    for position, (number, cells) in enumerate(table.rows):
        row = {table.names.get(key, key): value for key, value in cells.items()} | cells
        try:
            text = clean(_present(_field(spec.question, row)))
            options = [clean(_present(option)) for option in _options(spec.options, row)]
            answer = cell_text(_field(spec.answer, row)) if labelled else ""
            name = cell_text(_field(spec.id, row)) if spec.id else str(position)
        except Exception as error:  # a user's template can raise anything
            table.problems.append((number, first_line(error)))
            continue
        while not verbatim and options and not options[-1]:
            options.pop()
        problem = None if verbatim or (text and all(options)) else "its question or an option is empty"
        if problem := problem or option_problem(options):
            table.problems.append((number, problem))
            continue
        questions.append(Question(name, text, options, None))
        answers.append((number, answer, options))
    if not labelled:
        table.refuse_problems()
        return questions
    labels = answer_indexes(table, answers, spec.answer_format)
    return [replace(question, label=label) for question, label in zip(questions, labels, strict=True)]


def shuffled(question: Question) -> Question:
    """Reorder the options, seeded by the question alone."""
    order = list(range(len(question.options)))
    random.Random(question.key).shuffle(order)
    label = None if question.label is None else order.index(question.label)
    return replace(question, options=[question.options[i] for i in order], label=label)


@cache
def _expression(source: str) -> Callable[[Row], Any]:
    match = re.fullmatch(r"\{\{((?:(?!\{\{).)*)\}\}", source.strip(), re.DOTALL)
    return SANDBOX.compile_expression(match[1], undefined_to_none=False) if match else template(source).render


def _field(source: str, row: Row) -> Any:
    """A column's name, dotted if it is nested; one `{{ expression }}`; or a template of text."""
    if "{{" in source or "{%" in source:
        value = _expression(source)(row)
        return str(value) if isinstance(value, Undefined) else value  # str() raises, naming what is missing
    value = row
    for name in [source] if source in row else source.split("."):
        if not isinstance(value, dict) or (name not in value and column_key(name) not in value):
            raise LlmcalError(f"it has no column {source}")
        value = value[name if name in value else column_key(name)]
    return value


def _options(source: str | list[str], row: Row) -> list[Any]:
    if isinstance(source, list):
        return [_field(item, row) if "{{" in item else item for item in source]
    options = _field(source, row)
    if not isinstance(options, list | tuple):
        raise LlmcalError(
            f'{source} is not a list; for columns write options: ["{{{{ a }}}}", "{{{{ b }}}}"]'
        )
    return list(options)


def _present(value: Any) -> Any:
    if value is None or isinstance(value, list | dict):
        raise LlmcalError("its question or an option is null, or is not text")
    return value


def _hellaswag(text: str) -> str:
    """HellaSwag's WikiHow part has bracketed headings, which lm-evaluation-harness takes out."""
    sentences = ". ".join(text.strip().split(" [title]"))
    return re.sub(r"\[[^\]\n]*\]", "", sentences).replace("  ", " ")
