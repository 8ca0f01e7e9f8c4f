"""Turn what users give as --task into tasks: questions, shots and a prompt format."""

import os
import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from llmcal.data.definitions import (
    TaskDefinition,
    expand,
    find_built_in,
    keys_named,
    mapped_questions,
    read_definition,
    read_splits,
)
from llmcal.data.harness import harness_tasks, is_harness_task
from llmcal.data.question_files import CONTEXT, ModelLabels, open_table, to_questions
from llmcal.data.questions import CLOZE_PROMPT, LETTER_PROMPT, ColumnUse, Question, Task, shuffled
from llmcal.data.reading import InMemory, NoHeaderError, as_sources
from llmcal.data.table import Roles, Table, cell_text, column_key
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.record.files import file_stem
from llmcal.record.prompts import ALL_ORDERS, OWN_VARIABLES, Asking, PromptFormat, variables
from llmcal.settings import TaskSettings

INSTRUCTION = "{% if instruction %}{{ instruction }}\n\n{% endif %}"
CLASSIFY_INSTRUCTION = "Choose the label that fits the text."
OPEN_INSTRUCTION = "Answer in as few words as you can."
# For each style of a classification: the text before the shots, and each question's template.
CLASSIFYING = {
    "cloze": ("{{ instruction }}\nLabels: {{ labels | join(', ') }}\n\n", "Text: {{ question }}\nLabel:"),
    "letter": (INSTRUCTION, "Text: {{ question }}\n{{ options }}\nAnswer:"),
}
OPEN_STOPS = ["\n", ". "]  # not a bare full stop or comma, which stand in 3.5 and 1,000

Shot = dict[str, Any]


@dataclass(frozen=True)
class _Source:
    name: str
    # A definition, a table of questions or its path, or None for a task of lm-evaluation-harness.
    content: TaskDefinition | str | InMemory | None
    is_built_in: bool = False


def load_tasks(
    names: Sequence[Any],
    settings: TaskSettings,
    *,
    letters_only: bool = False,
    model_labels: ModelLabels | None = None,
    recorded_shots: Mapping[str, list[Shot]] | None = None,
) -> list[Task]:
    """With `letters_only`, letter style is the default. `recorded_shots` are a stored run's, by file stem."""
    # Resolve every name first, so that a typo in the last one is not found after a long download.
    sources = [source for name in as_sources(names) for source in _resolve(name)]
    sources = [source for i, source in enumerate(sources) if source not in sources[:i]]
    if not sources:
        raise LlmcalError("give at least one task with --task; `llmcal tasks` lists them")
    signals = settings["confidence"]
    # A model that writes its answer, or sees several orders, needs the options lettered.
    is_written = bool(settings["think"]) or "votes" in signals or "logits" not in signals
    by_letter = letters_only or settings["orders"] != 1 or is_written
    tasks: list[Task] = []
    for source in sources:
        if source.content is None:
            for task in harness_tasks(source.name, settings):
                tasks.append(replace(task, prompt=replace(task.prompt, asking=_asking(settings))))
            continue
        if isinstance(source.content, TaskDefinition):
            task, examples = _from_definition(source, source.content, settings, by_letter)
        else:
            task, examples = _from_file(source.name, source.content, settings, by_letter, model_labels), None
        task = _with_shots(task, examples, settings, (recorded_shots or {}).get(file_stem(task.name), []))
        _check_asking(task)
        tasks.append(task)
    _check_names(tasks)
    return tasks


def _resolve(name: Any) -> list[_Source]:
    if isinstance(name, InMemory):
        return [_Source(name.name, name)]
    if not isinstance(name, str):
        raise LlmcalError(f"a task is a name, a path or a table, not {name!r:.42}")
    if is_harness_task(name):
        return [_Source(name, None)]
    path = Path(name).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        return [_Source(task, content) for task, content in expand(path.stem, read_definition(path)).items()]
    if path.suffix or os.sep in name:
        return [_Source(path.stem, str(path))]
    return [_Source(task, content, is_built_in=True) for task, content in find_built_in(name).items()]


def _from_file(
    name: str, path: str | InMemory, settings: TaskSettings, by_letter: bool, model_labels: ModelLabels | None
) -> Task:
    try:
        file = to_questions(open_table(path, settings), settings, model_labels)
    except NoHeaderError as error:
        if settings["labels"]:
            raise
        raise NoHeaderError(f"{error}. To classify texts that have no labels, give --labels too") from error
    stemless = not any(question.text for question in file.questions)
    instruction = settings["instruction"] or cell_text(file.table.beside.get("task_prefix"))  # BIG-bench's
    if not file.labels and not file.layout.options:
        style, instruction = "open", instruction or OPEN_INSTRUCTION
    else:
        by_text = (file.labels or stemless) and not by_letter
        style = settings["style"] or ("cloze" if by_text else "letter")
    if style == "open" and file.labels:
        raise LlmcalError("--labels are options to choose from: leave out --style open")
    description = INSTRUCTION
    template = LETTER_PROMPT if style == "letter" else CLOZE_PROMPT
    if file.labels:
        description, template = CLASSIFYING[style]
    if stemless:
        template = "{{ options }}\nAnswer:" if style == "letter" else ""
    prompt = PromptFormat(
        style,
        template,
        description,
        instruction=instruction or (CLASSIFY_INSTRUCTION if file.labels else ""),
        labels=file.labels,
        context_columns=file.layout.context,
        stops=OPEN_STOPS if style == "open" else [],
    )
    return Task(name, prompt, file.questions, file.columns)


def _from_definition(
    source: _Source, definition: TaskDefinition, settings: TaskSettings, by_letter: bool
) -> tuple[Task, list[Question] | None]:
    """Returns the task, and the questions of its split for shots if it has one."""
    style = settings["style"] or ("letter" if by_letter and definition.style != "open" else definition.style)
    if (style == "open") != (definition.style == "open"):
        has = "options, which its answers refer to" if style == "open" else "no options"
        raise LlmcalError(f"{source.name} has {has}: leave out --style {style}")
    prompt = _defined_prompt(definition, style, settings, source.is_built_in)
    is_folder = not source.is_built_in and Path(str(definition.dataset)).is_dir()
    wanted = [definition.split, definition.shots_split] if settings["shots"] else [definition.split]
    splits = read_splits(source.name, definition, wanted, None if is_folder else settings["data_dir"])
    settings = settings | {"answer_format": definition.answer_format or settings["answer_format"]}
    if source.is_built_in:
        settings["answer_column"] = None
    elif given := settings["id_column"]:
        definition = definition.model_copy(update={"id": None if column_key(given) == "none" else given})
    shuffles = definition.shuffle and style == "letter" and not definition.labels
    context = prompt.context_columns

    def read(table: Table, settings: TaskSettings) -> list[Question]:
        questions = mapped_questions(table, definition, context, settings, verbatim=source.is_built_in)
        return [shuffled(question) for question in questions] if shuffles else questions

    table, examples = splits.pop(definition.split), None
    if definition.shots_split in splits:
        labelled = read(splits[definition.shots_split], settings | {"unlabelled": False})
        examples = list(filter(_can_be_shot, labelled))
    columns = None if source.is_built_in else _column_use(table, definition, context)
    return Task(source.name, prompt, read(table, settings), columns), examples


def _defined_prompt(
    definition: TaskDefinition, style: str, settings: TaskSettings, is_built_in: bool
) -> PromptFormat:
    template = definition.letter_prompt if style == "letter" else definition.cloze_prompt
    in_template = sorted(variables(template) - OWN_VARIABLES)
    added = map(column_key, settings["context_columns"] or definition.context)
    instruction = settings["instruction"] or definition.instruction
    if style == "open" and settings["chat"]:
        instruction = instruction or OPEN_INSTRUCTION
    return PromptFormat(
        style,
        template,
        (INSTRUCTION if instruction else "") + definition.description,
        subject=(definition.config or "").replace("_", " "),
        instruction=instruction,
        labels=definition.labels or None,
        blank=definition.blank if style == "cloze" else None,
        close_prefixes=style == "letter" or not is_built_in,  # lm-evaluation-harness scores bare options
        shot_separator=definition.shot_separator,
        context_columns=list(dict.fromkeys([*in_template, *added])),
        question_template=definition.question if len(variables(definition.question)) > 1 else None,
        stops=(definition.stops or OPEN_STOPS) if style == "open" else [],
        grading=definition.grading,
    )


def _column_use(table: Table, definition: TaskDefinition, context: list[str]) -> ColumnUse:
    def named(*sources: str | None) -> list[str]:
        words = {key for text in sources if text for key in keys_named(text)}
        return [key for key in table.names if key in words]

    listed = definition.labels or definition.options
    roles: Roles = {
        "context": named(*context),
        "question": named(definition.question),
        "options": named(listed) if isinstance(listed, str) else named(*listed),
        "answer": named(definition.answer),
        "id": named(definition.id),
    }
    use = ColumnUse.of(table, roles)
    if passages := [key for key in table.names if key in CONTEXT and table.names[key] in use.unused]:
        warn(
            f"{table.path}: the task's prompt leaves out {first_few(table.headers(passages))}. If the "
            f"questions need that, pass --context-columns {table.quoted(passages)}"
        )
    return use


def _with_shots(
    task: Task, examples: list[Question] | None, settings: TaskSettings, recorded: list[Shot]
) -> Task:
    questions, count = task.questions, settings["shots"] or 0
    if not questions:
        raise LlmcalError(f"{task.name} has no questions")
    if count and examples is None:
        questions, examples = _set_aside(task, count, settings["seed"], recorded)
    shots = [_stored_form(question, settings["orders"] != 1) for question in (examples or [])[:count]]
    if len(shots) < count:
        raise LlmcalError(f"{task.name} has {len(shots)} examples for shots, not {count}")
    prompt = replace(
        task.prompt,
        chat=settings["chat"],
        chat_args=settings["chat_args"],
        shots=shots,
        asking=_asking(settings),
    )
    return replace(task, prompt=prompt, questions=questions)


def _asking(settings: TaskSettings) -> Asking:
    orders = settings["orders"]
    return Asking(
        orders=ALL_ORDERS if orders == "all" else min(orders, ALL_ORDERS),
        pmi=settings["pmi"],
        hidden_states=bool(settings["hidden_states"]),
        think=settings["think"],
        confidence=list(dict.fromkeys(settings["confidence"])),
        votes=settings["votes"] or Asking.votes,
        sampling_temperature=settings["sampling_temperature"] or Asking.sampling_temperature,
        seed=settings["seed"] if "votes" in settings["confidence"] else 0,
    )


def _check_asking(task: Task) -> None:
    prompt, asking = task.prompt, task.prompt.asking
    if asking.orders > 1 and prompt.style != "letter":
        raise LlmcalError("--orders rotates the options that the prompt lists: use --style letter")
    if prompt.style == "open" and (asking.pmi or asking.hidden_states):
        raise LlmcalError(f"--pmi and --hidden-states need options, and {task.name} has none")
    if prompt.blank and asking != Asking(hidden_states=asking.hidden_states):
        raise LlmcalError(
            f"each option of {task.name} has a prompt of its own: use --style letter with these flags"
        )
    if asking.pmi and asking.think:
        raise LlmcalError(
            "--pmi scores the options without the question, which leaves nothing to --think about"
        )


def _check_names(tasks: list[Task]) -> None:
    reported = [group for task in tasks for group in {task.group(question) for question in task.questions}]
    for listed in (reported, [task.name for task in tasks]):
        if twice := [name for name, count in Counter(listed).items() if count > 1]:
            raise LlmcalError(
                f"two tasks are named {first_few(twice)}: rename one, or score them into two folders"
            )
    if len({task.prompt.style == "open" for task in tasks}) > 1:
        raise LlmcalError(
            "open questions and questions with options cannot be pooled: score them into two folders"
        )


def _can_be_shot(question: Question) -> bool:
    return question.right_option is not None or bool(question.accepted)


def _set_aside(
    task: Task, count: int, seed: int, recorded: Sequence[Shot]
) -> tuple[list[Question], list[Question]]:
    """Takes the shots from the task's own questions. Returns the questions that are left, and the shots.

    The `recorded` shots of a stored run are used again if they are still there, so that it can resume.
    """
    questions = task.questions
    usable = [place for place, question in enumerate(questions) if _can_be_shot(question)]
    if count >= len(questions) or count > len(usable):
        raise LlmcalError(f"{task.name} has too few labelled questions to set {count} aside as shots")
    by_id = {(questions[place].id, questions[place].text): place for place in usable}
    by_text = {questions[place].text: place for place in usable}  # for when row numbers have shifted
    found = [by_id.get((shot["id"], shot["question"]), by_text.get(shot["question"])) for shot in recorded]
    chosen = [place for place in dict.fromkeys(found) if place is not None]
    which = f"the {count} questions that its stored run used"
    if len(chosen) != count:
        chosen, which = usable[-count:], f"its last {count} questions"
        possible = min(count, len({questions[place].label for place in usable}))
        if task.prompt.labels and len({questions[place].label for place in chosen}) < possible:
            chosen = _of_each_label(questions, usable, count, seed)
            which = f"{count} questions of {possible} labels, chosen by seed as the last {count} have fewer,"
    warn(f"{task.name} has no split for shots, so {which} are set aside as shots")
    left = [question for place, question in enumerate(questions) if place not in chosen]
    return left, [questions[place] for place in chosen]


def _stored_form(question: Question, sort_options: bool) -> Shot:
    """With `sort_options`, the shot is the same in whatever order its options were typed."""
    options, label = question.options, question.label
    if sort_options and label is not None:
        options, label = sorted(options), sorted(options).index(options[label])
    shot: Shot = {"id": question.id, "question": question.text, "options": options, "label": label}
    if question.context:
        shot["context"] = question.context
    if question.accepted:
        shot["answer"] = question.accepted[0]
    return shot


def _of_each_label(questions: list[Question], places: list[int], count: int, seed: int) -> list[int]:
    """Picks at random one question of each label, then a second of each, until there are enough."""
    rng = random.Random(seed)
    by_label = defaultdict(list)
    for place in rng.sample(places, len(places)):
        by_label[questions[place].label].append(place)
    in_turns = [place for turn in zip_longest(*by_label.values()) for place in turn if place is not None]
    return rng.sample(in_turns[:count], count)
