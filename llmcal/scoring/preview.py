"""What a model will see, without loading it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

from llmcal.adapters.opening import traits_of
from llmcal.data.questions import ColumnUse, Question, Task
from llmcal.data.table import Table
from llmcal.data.writing import emptied, replace_table, table_output, table_suffix
from llmcal.errors import LlmcalError
from llmcal.keywords import public
from llmcal.record.files import PathLike, check_output
from llmcal.record.prompts import Request
from llmcal.scoring.reading import rotations
from llmcal.scoring.run import plan, run_config
from llmcal.settings import RunConfig, ScoreSettings

AsSeen = Callable[[Request], tuple[str, tuple[str, ...]]]  # the prompt, and what is scored for each option
MADE = {"task", "id", "prompt", "options", "scored", "accepted"}  # every column except `label`
PREVIEW = table_output("an output of `llmcal preview`", lambda keys: set(keys) >= MADE - {"accepted"})


class Preview(list[dict[str, Any]]):
    """A row for each question. `columns` says, by task, which columns of a user's file are used."""

    columns: dict[str, ColumnUse]


@public
def preview(
    task: Any = None,
    model: Any = None,
    *,
    tokenizer: Any = None,
    config: PathLike | None = None,
    out: PathLike | None = None,
    **settings: Unpack[ScoreSettings],
) -> Preview:
    """Show the questions as `score` would put them, without loading any weights.

    Returns a dictionary for each question, with its `prompt`, `options` and `label`.

    Parameters
    ----------
    task : str, path, DataFrame, or a list of those
        A built-in task's name, your own questions, or a task's YAML file.
    model : str, path or object, optional
        Needed only for its chat template, or for a classifier's labels.
    tokenizer : optional
        The tokenizer of a loaded model.
    config : path, optional
        Settings as YAML, or the name of a config that comes with llmcal. Arguments win over it.
    out : path, optional
        A table to write the rows to, such as a .jsonl or .csv file.

    Examples
    --------
    >>> print(llmcal.preview("starter", style="cloze")[0]["prompt"])
    """
    run = run_config(config, {**settings, "task": task, "model": model})
    if out:
        table_suffix(out)
        check_output(out, PREVIEW, [run["task"], config])
    works = plan(run, run["model"], {})
    as_seen = _as_seen(run, works[0].task, tokenizer)
    rows = Preview(_row(work.task, work.task.questions[p], as_seen) for work in works for p in work.wanted)
    rows.columns = {work.task.name: work.task.columns for work in works if work.task.columns}
    if out:
        replace_table(out, rows, _edited)
    return rows


def _edited(old: Table, new: Table) -> list[str]:
    """A label may change, as people preview a file until its labels are read rightly."""
    return emptied(old, new, [key for key in old.names if key not in MADE])


def _as_seen(run: RunConfig, task: Task, tokenizer: Any) -> AsSeen:
    if traits_of(run["model"], run).is_remote:  # the server applies the template
        return _as_written
    return _by_classifier(run, task) or _by_chat_template(run, tokenizer) or _as_written


def _as_written(request: Request) -> tuple[str, tuple[str, ...]]:
    context, shots = request.contexts[0], len(request.shots)
    if not request.chat:
        return request.text(context, shots), request.continuations
    turns = [f"[{turn['role']}]\n{turn['content']}" for turn in request.messages(context, shots)]
    return "\n".join(turns), request.continuations


def _by_classifier(run: RunConfig, task: Task) -> AsSeen | None:
    """A classification head gets the bare text, and an NLI model a hypothesis for each label."""
    if not run["model"] or not task.prompt.labels:
        return None
    from llmcal.adapters.hf import classifier
    from llmcal.adapters.hf.loading import classifier_config

    if not (config := classifier_config(run["model"], run)):
        return None

    def as_seen(request: Request) -> tuple[str, tuple[str, ...]]:
        inputs, _ = classifier.plan(request.bare, classifier.head_labels(config), str(run["model"]))
        if len(inputs) == 1:
            return "\n".join(inputs[0]), request.bare.options
        return inputs[0][0], tuple(texts[-1] for texts in inputs)

    return as_seen


def _by_chat_template(run: RunConfig, tokenizer: Any) -> AsSeen | None:
    """None where the prompt is plain text."""
    if not (run["chat"] or (run["think"] and (run["model"] or tokenizer))):
        return None
    if tokenizer is None and not run["model"]:
        raise LlmcalError("--chat shows a model's own template: name the model with --model")
    from llmcal.adapters.hf.loading import Checkpoint
    from llmcal.adapters.hf.prompting import Framer

    if tokenizer is None:
        checkpoint = Checkpoint.named(run["model"], run)
        with checkpoint.explaining_failure():
            tokenizer = checkpoint.tokenizer()
    framer = Framer(tokenizer)

    def as_seen(request: Request) -> tuple[str, tuple[str, ...]]:
        frame = framer.frame(request, is_thought=bool(run["think"]))
        return frame.text(request.contexts[0], len(request.shots)), frame.continuations

    return as_seen


def _row(task: Task, question: Question, as_seen: AsSeen) -> dict[str, Any]:
    """With several orders, the row shows the first."""
    order = rotations(question.options, task.prompt.asking.orders)[0]
    options = [question.options[index] for index in order]
    prompt, continuations = as_seen(task.request(replace(question, options=options)))
    return {
        "task": task.group(question),
        "id": question.id,
        "prompt": prompt,
        "options": options,
        "label": question.label_in(order),
        "scored": list(continuations),
        "accepted": question.accepted,
    }
