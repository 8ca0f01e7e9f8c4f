"""Turn what users give as --task into tasks: questions, shots and a prompt format."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llmcal.errors import LlmcalError, first_few, warn
from llmcal.questions.defined_rows import fetch_splits, shuffled, to_questions
from llmcal.questions.definition import TaskSpec, expand, find_built_in, read_spec
from llmcal.questions.own_file import read_questions
from llmcal.questions.task import CLOZE_PROMPT, LETTER_PROMPT, Question, Task, TaskOptions
from llmcal.record.prompts import PromptFormat

INSTRUCTION = "{% if instruction %}{{ instruction }}\n\n{% endif %}"
CLASSIFY_INSTRUCTION = "Choose the label that fits the text."
CLASSIFY_CLOZE = ("{{ instruction }}\nLabels: {{ labels | join(', ') }}\n\n", "Text: {{ question }}\nLabel:")
CLASSIFY_LETTER = (INSTRUCTION, "Text: {{ question }}\n{{ options }}\nAnswer:")


def load_tasks(names: Sequence[str], options: TaskOptions) -> list[Task]:
    # Resolve every name first, so that a typo in the last one is not found after a long download.
    sources = [source for name in names for source in _resolve(name)]
    sources = [source for i, source in enumerate(sources) if source not in sources[:i]]
    if not sources:
        raise LlmcalError("give at least one task with --task; `llmcal tasks` lists them")
    tasks = [
        _from_file(name, source, options)
        if isinstance(source, str)
        else _from_spec(name, source, own, options)
        for name, source, own in sources
    ]
    reported = [group for task in tasks for group in {q.group or task.name for q in task.questions}]
    for listed in (reported, [task.name for task in tasks]):
        if twice := [name for name, count in Counter(listed).items() if count > 1]:
            raise LlmcalError(
                f"two tasks are named {first_few(twice)}: rename one, or score them into two folders"
            )
    for task in tasks:
        ids = Counter((question.group, question.id) for question in task.questions)
        if twice := [name for (_, name), count in ids.items() if count > 1]:
            raise LlmcalError(f"{task.name} uses the ids {first_few(twice)} more than once")
    return tasks


def _resolve(name: str) -> list[tuple[str, TaskSpec | str, bool]]:
    """(task name, its definition or its file of questions, whether it is the user's own)"""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        return [(task, spec, True) for task, spec in expand(path.stem, read_spec(path)).items()]
    if path.suffix or os.sep in name:
        return [(path.stem, str(path), True)]
    return [(task, spec, False) for task, spec in find_built_in(name).items()]


def _from_file(name: str, path: str, options: TaskOptions) -> Task:
    questions, labels = read_questions(path, options)
    style = options.style or ("cloze" if labels else "letter")
    if labels:
        description, template = CLASSIFY_CLOZE if style == "cloze" else CLASSIFY_LETTER
    else:
        description, template = INSTRUCTION, CLOZE_PROMPT if style == "cloze" else LETTER_PROMPT
    instruction = options.instruction or (CLASSIFY_INSTRUCTION if labels else "")
    prompt = PromptFormat(style, template, description, instruction=instruction, labels=labels)
    return _with_shots(name, prompt, questions, None, options)


def _from_spec(name: str, spec: TaskSpec, own: bool, options: TaskOptions) -> Task:
    style = options.style or spec.style
    is_folder = own and Path(str(spec.dataset)).is_dir()
    splits = fetch_splits(name, spec, None if is_folder else options.data_dir)
    spec = spec.model_copy(update={"answer_format": spec.answer_format or options.answer_format})

    def read(split: str, labelled: bool) -> list[Question]:
        questions = to_questions(splits[split](), spec, verbatim=not own, labelled=labelled)
        return [shuffled(q) for q in questions] if spec.shuffle and style == "letter" else questions

    has_pool = options.shots and spec.shots_split in splits and spec.shots_split != spec.split
    pool = read(str(spec.shots_split), True) if has_pool else None
    prompt = PromptFormat(
        style,
        spec.letter_prompt if style == "letter" else spec.cloze_prompt,
        (INSTRUCTION if options.instruction else "") + spec.description,
        subject=(spec.config or "").replace("_", " "),
        instruction=options.instruction or "",
        blank=spec.blank if style == "cloze" else None,
        close_prefixes=own or style == "letter",  # lm-evaluation-harness scores bare options
    )
    return _with_shots(name, prompt, read(spec.split, not options.unlabelled), pool, options)


def _with_shots(
    name: str,
    prompt: PromptFormat,
    questions: list[Question],
    pool: list[Question] | None,
    options: TaskOptions,
) -> Task:
    count = options.shots
    if not questions:
        raise LlmcalError(f"{name} has no questions")
    if count and pool is None:
        if count >= len(questions) or options.unlabelled:
            raise LlmcalError(f"{name} has too few labelled questions to set {count} aside as shots")
        questions, pool = questions[:-count], questions[-count:]
        warn(f"{name} has no split for shots, so its last {count} questions are set aside as shots")
    if count > len(pool or ()):
        raise LlmcalError(f"{name} has {len(pool or ())} examples for shots, not {count}")
    shots = [
        {"id": q.id, "question": q.text, "options": q.options, "label": q.label} for q in (pool or [])[:count]
    ]
    return Task(name, replace(prompt, chat=options.chat, chat_args=options.chat_args, shots=shots), questions)
