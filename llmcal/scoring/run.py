"""A whole run: read its settings and tasks, open the model, resume, and score. A sweep is several runs."""

import gc
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Unpack

from llmcal.adapters.contract import Adapter, Traits
from llmcal.adapters.hf.processes import Processes
from llmcal.adapters.opening import hugging_face, open_adapter, traits_of
from llmcal.data.harness import is_harness_task
from llmcal.data.questions import Task, chosen
from llmcal.data.reading import NULLS, read_settings
from llmcal.data.table import caseless
from llmcal.data.tasks import load_tasks
from llmcal.errors import LlmcalError, first_few, first_line, tell, warn
from llmcal.keywords import checked, public, settled
from llmcal.record.files import PathLike, digest, file_stem, keep_inputs, visible
from llmcal.record.folder import RunFolder
from llmcal.record.joining import concat
from llmcal.record.prompts import MAX_OPTIONS, Asking, PromptFormat
from llmcal.record.scores import SAMPLING_GRID, Kind, Scores
from llmcal.scoring.collecting import Collector, Progress, Stored, Work, announce_requests
from llmcal.scoring.scorer import Journal, Scorer, kind_of
from llmcal.settings import LabelFlags, RunConfig, ScoreSettings

# A sweep varies these settings. The model comes first, so that each one loads once.
AXES = ("model", "shots", "style", "chat", "instruction")
MAX_RUNS = 1000
REQUIRED = {
    "task": "a file of questions, or with --task one that `llmcal tasks` lists",
    "model": "a model with --model",
    "out": "a folder for the results with --out",
}
# The flags that name the user's columns. A calibrator remembers them.
COLUMN_FLAGS = ("question_column", "option_columns", "answer_column", *LabelFlags.__annotations__)


def run_config(config: PathLike | None, arguments: Mapping[str, Any]) -> RunConfig:
    """A run's settings. Arguments win over the config file, and the file over the environment."""
    given: dict[str, Any] = {"data_dir": os.environ.get("LLMCAL_DATA_DIR") or None}
    if config is not None:
        path = _config_path(config)
        given |= checked(RunConfig, read_settings(path), path)
    given |= checked(RunConfig, arguments)
    for key in ("data_dir", "out", "model"):
        if given.get(key):
            given[key] = os.path.expanduser(given[key])
    run = settled(RunConfig, given)
    _check_together(run)
    return run


def _config_path(config: PathLike) -> Path:
    shipped = {path.stem: path for path in sorted(Path(str(files("llmcal.configs"))).glob("*.yaml"))}
    if Path(config).is_file():
        return Path(config)
    if str(config) not in shipped:
        raise LlmcalError(
            f"{config}: no such file. The configs that come with llmcal are {first_few(shipped, 20)}"
        )
    return shipped[str(config)]


def _check_together(run: RunConfig) -> None:
    labels = run["labels"]
    if labels is not None and not 2 <= len(set(map(caseless, labels))) == len(labels) <= MAX_OPTIONS:
        raise LlmcalError(f"labels: give 2 to {MAX_OPTIONS} distinct labels")
    if run["limit"] and run["subset"]:
        raise LlmcalError("--limit takes the first questions and --subset random ones: give one of them")
    if (run["votes"] or run["sampling_temperature"]) and "votes" not in run["confidence"]:
        raise LlmcalError("--votes and --sampling-temperature belong to --confidence votes: add that")
    if (run["orders"] != 1 or run["pmi"] or run["hidden_states"]) and "logits" not in run["confidence"]:
        raise LlmcalError("--orders, --pmi and --hidden-states read the logits: add logits to --confidence")


def refuse_incomplete(run: RunConfig, needed: Sequence[str]) -> None:
    """One refusal names each of the needed settings that is missing, and what the user's file lacks."""
    missing = [REQUIRED[name] for name in needed if not run.get(name)]
    if not missing:
        return
    message = f"give {', and '.join(missing)}"
    if run["task"] and all(isinstance(task, str) and os.path.isfile(task) for task in run["task"]):
        try:
            plan(run, run["model"], {})
        except LlmcalError as error:
            message += f". Also, {error}"
    raise LlmcalError(message)


@public
def score(
    model: Any = None,
    task: Any = None,
    *,
    tokenizer: Any = None,
    config: PathLike | None = None,
    out: PathLike | None = None,
    **settings: Unpack[ScoreSettings],
) -> Scores:
    """Run a model on one or more tasks, and return its log-probability for each option as `Scores`.

    Parameters
    ----------
    model : str, path or object, optional
        A model's id or folder, a loaded model, a transformers pipeline, or an adapter of your own.
    tokenizer : optional
        The tokenizer of a loaded model.
    task : str, path, DataFrame, or a list of those
        A built-in task's name, your own questions, or a task's YAML file.
    config : path, optional
        Settings as YAML, or the name of a config that comes with llmcal. Arguments win over it.
    out : path, optional
        A folder in which scores are stored as they come. The same call resumes a run in it.

    Examples
    --------
    >>> scores = llmcal.score("HuggingFaceTB/SmolLM2-135M-Instruct", "starter", limit=40, out="runs/smol")
    """
    named = isinstance(model, str | Path)
    run = run_config(config, {**settings, "task": task, "model": model if named else None, "out": out})
    return execute(run, None if named else model, tokenizer)


def execute(
    run: RunConfig,
    loaded: Any = None,
    tokenizer: Any = None,
    *,
    held: dict[str, Adapter] | None = None,
    most_tasks: int | None = None,
) -> Scores:
    """Read a run's tasks, and score them. All that can be checked without the model is checked first.

    `loaded` is a model that is given as an object. In `held`, a sweep keeps a local model, by its name, from
    one run to the next. `most_tasks` is the limit of the report that is to follow.
    """
    model = run["model"] if loaded is None else loaded
    if model is None:
        refuse_incomplete(run, ["model", "task"])
    processes = Processes(run["device"])
    folder = RunFolder(run["out"]) if run["out"] and processes.is_main else None
    for file in visible(folder.path, "*.parquet") if folder else ():
        keep_inputs(file, run["task"])
    shots = _recorded_shots(folder) if folder and run["shots"] and not run["overwrite"] else {}
    works = plan(run, model, processes.from_main(shots))
    tasks = [work.task for work in works]
    with folder.locked() if folder else nullcontext():
        stored = Stored(folder, tasks, run["overwrite"]) if folder else None
        if run["hidden_states"] is None:  # a stored run goes on with hidden states or without, as it began
            for work in works:
                if processes.from_main(stored and stored.has_states(work.task)):
                    work.keep_states()
        if stored:
            stored.check_names(run["model"], run["dtype"])
            for work in works:
                stored.resume(work)
        _check_task_count(works, stored, most_tasks)
        if processes.is_main:
            _announce(works, traits_of(model, run))

        prompt = tasks[0].prompt
        adapter = (held or {}).get(run["model"] or "") or open_adapter(model, tokenizer, prompt, run)
        if held is not None and _is_local(model, run):  # a server is probed in each way that it is asked
            held[str(model)] = adapter
        processes.require_same(adapter.provenance().weights, [(one.prompt, one.questions) for one in tasks])
        if stored:
            stored.check_model(Scorer(adapter).provenance(prompt), prompt.chat or bool(run["think"]))
            for work in works:
                stored.take_new_labels(work, adapter)
        is_new = not processes.from_main(bool(stored and stored.scores))
        if is_new and run["hidden_states"] is None and _is_local(model, run):
            _keep_states_for_a_probe(works, adapter)
        if stored and run["overwrite"]:
            stored.folder.clear(stored.to_replace)

        with (
            folder.journaling() if folder else nullcontext() as journal,
            Progress(sum(len(work.wanted) for work in works), shown=processes.is_main) as progress,
        ):
            scorer = Scorer(adapter, Journal(journal) if journal else None, processes)
            columns = {name: value for name, value in run.items() if name in COLUMN_FLAGS and value}
            collector = Collector(scorer, processes, folder, progress, columns)
            unfinished = processes.from_main(any(work.missing(work.wanted) for work in works))
            if run["stop_within"] and unfinished:
                return concat(collector.until_known(works, run["stop_within"], run["seed"]))
            return concat(collector.everything(works))


def plan(run: RunConfig, model: Any, recorded_shots: dict[str, Any]) -> list[Work]:
    """Read the run's tasks, and choose their questions. Nothing after this reads a source.

    Each prompt is rendered, so that a bad one is found before any model loads.
    """
    traits = traits_of(model, run)
    is_local = _is_local(model, run)
    labels = partial(_classifier_labels, model, run) if is_local else None
    if any(map(is_harness_task, run["task"])) and not _scores_continuations(model, run):
        raise LlmcalError(
            "an lm-eval: task needs a local language model, not a server, classifier or encoder"
        )
    tasks = load_tasks(
        run["task"], run, letters_only=traits.letters_only, model_labels=labels, recorded_shots=recorded_shots
    )
    if traits.is_encoder or (is_local and hugging_face().is_encoder(model, run)):
        tasks, traits = [_for_encoder(task, run) for task in tasks], replace(traits, gives_grid=False)
    works = []
    for task in tasks:
        wanted = chosen(task, run)
        grid = sampling_grid(task, run) if traits.gives_grid else ()
        works.append(Work(task, wanted, grid, bool(run["limit"]) and len(wanted) < len(task.questions)))
        for position in wanted:
            task.request(task.questions[position])
    has_labels = not run["unlabelled"] and all(any(q.is_labelled for q in task.questions) for task in tasks)
    if run["stop_within"] and not (has_labels and kind_of(tasks[0].prompt) is Kind.OPTIONS):
        raise LlmcalError("--stop-within waits for T, which takes labels and a score for each option")
    return works


def _is_local(model: Any, run: RunConfig) -> bool:
    """Whether llmcal runs the model itself, and not through a server or the user's own adapter."""
    return model is not None and not isinstance(model, Adapter) and not traits_of(model, run).is_remote


def _scores_continuations(model: Any, run: RunConfig) -> bool:
    """Whether the model can score any text after any prompt. No weights are loaded to find out."""
    if _is_local(model, run):
        return not (hugging_face().classifier_config(model, run) or hugging_face().is_encoder(model, run))
    traits = traits_of(model, run)
    return not (traits.url or traits.letters_only or traits.is_encoder)


def _keep_states_for_a_probe(works: Sequence[Work], adapter: Adapter) -> None:
    """A classification keeps its hidden states by default. One question shows if the model gives them."""
    if not all(work.task.prompt.labels and "logits" in work.task.prompt.asking.confidence for work in works):
        return
    task = works[0].task
    try:
        list(adapter.score([replace(task.request(task.questions[0]), hidden_states=True)]))
    except Exception:  # a fault that has nothing to do with the states comes again in scoring
        tell("This model's hidden states cannot be read, so it is scored without them")
        return
    for work in works:
        work.keep_states()


def sampling_grid(task: Task, run: RunConfig) -> tuple[float, ...]:
    """The sampling temperatures under which a task is scored too."""
    prompt, asking = task.prompt, task.prompt.asking
    wanted = run["store_grid"]
    if wanted is None:
        wanted = prompt.style == "letter" or bool(run["sampling_temperatures"])
    # The grid predicts a sample only if the model would write every option straight after one prompt.
    one_prompt = not (prompt.blank or prompt.style == "open" or asking.orders > 1 or asking.think)
    if not wanted or not one_prompt or "logits" not in asking.confidence:
        return ()
    of_votes = [asking.sampling_temperature] if "votes" in asking.confidence else []
    return tuple(sorted({*SAMPLING_GRID, *run["sampling_temperatures"], *of_votes}))


def _recorded_shots(folder: RunFolder) -> dict[str, list[dict]]:
    """The shots of the stored scores, by file stem. A run that resumes keeps them."""
    stored = folder.everything()
    return {stem: prompt.shots for stem in stored for prompt in stored[stem].prompts.values() if prompt}


def _classifier_labels(model: Any, run: RunConfig, written: list[str]) -> list[str] | None:
    """If the model is a classifier, return its labels for a file in which these are written."""
    config = hugging_face().classifier_config(model, run)
    from llmcal.adapters.hf.classifier import labels_for_file

    return labels_for_file(config, written) if config else None


def _for_encoder(task: Task, run: RunConfig) -> Task:
    """An encoder gets the bare text, after any instruction that the user gave, and keeps its states."""
    prompt = task.prompt
    if not prompt.labels:
        raise LlmcalError(
            f"an encoder classifies texts into one fixed list of labels, and {task.name} has no such list. "
            "Give it with --labels, or use a language model for questions that have options of their own"
        )
    if prompt.shots or prompt.chat or replace(prompt.asking, hidden_states=False) != Asking():
        raise LlmcalError(
            "an encoder reads each text once, with no prompt: leave out --shots, --chat, --orders, --pmi, "
            "--think and --confidence"
        )
    bare = PromptFormat(
        "cloze",
        "{{ question }}",
        "{% if instruction %}{{ instruction | trim }} {% endif %}",
        instruction=run["instruction"] or "",
        labels=prompt.labels,
        close_prefixes=False,
        context_columns=prompt.context_columns,
        question_template=prompt.question_template,
        asking=Asking(hidden_states=True),
    )
    return replace(task, prompt=bare)


def _check_task_count(works: Sequence[Work], stored: Stored | None, most: int | None) -> None:
    groups = {work.task.group(work.task.questions[position]) for work in works for position in work.wanted}
    groups |= {task for scores in (stored.scores.values() if stored else ()) for task in scores.prompts}
    if most and len(groups) > most:
        raise LlmcalError(
            f"{len(groups):,} tasks are over a report's limit of {most}: is the task column the right one?"
        )


def _announce(works: Sequence[Work], traits: Traits) -> None:
    for work in works:
        if work.task.columns:
            tell(f"{work.task.name} {work.task.columns}")
    if traits.is_remote:
        asked = [(work.task, [work.task.questions[p] for p in work.missing(work.wanted)]) for work in works]
        announce_requests(asked, traits.url)


@dataclass(frozen=True)
class Swept:
    scores: dict[str, Scores]  # by the name of each run that finished
    failures: dict[str, str]  # the cause, by the name of each run that did not


def combinations(
    config: PathLike, out: PathLike | None, flags: Mapping[str, Any]
) -> tuple[Path, dict[str, RunConfig]]:
    """The sweep's folder, and its runs by name."""
    path = _config_path(config)
    settings = read_settings(path) | {name: value for name, value in flags.items() if value is not None}
    out = out or settings.get("out")
    if not out:
        raise LlmcalError(f"give {REQUIRED['out']}")
    axes = {name: _values(settings.pop(name)) for name in AXES if name in settings}
    if not axes.get("model") or not all(axes.values()):
        raise LlmcalError(f"{path} must name at least one model, and may hold no empty list")
    if prod(map(len, axes.values())) > MAX_RUNS:
        raise LlmcalError(f"{path} has more than the limit of {MAX_RUNS:,} combinations")
    runs: dict[str, RunConfig] = {}
    for values in product(*axes.values()):
        chosen = settings | {axis: one for axis, one in zip(axes, values, strict=True) if one not in NULLS}
        checked(RunConfig, chosen, path)
        run = run_config(None, chosen)
        name = _name(run, axes["model"])
        run["out"] = str(Path(out).expanduser() / name)
        runs[name] = run
    return Path(out).expanduser(), runs


def run_all(runs: Mapping[str, RunConfig], most_tasks: int) -> Swept:
    swept = Swept({}, {})
    held: dict[str, Adapter] = {}
    for count, (name, run) in enumerate(runs.items(), 1):
        tell(f"Run {count} of {len(runs)}: {name}")
        if run["model"] not in held:  # free the last model's memory before the next one loads
            held.clear()
            gc.collect()
        try:
            scores = execute(run, held=held, most_tasks=most_tasks)
            if not scores.answered.any():
                raise LlmcalError("every question was set aside")
            swept.scores[name] = scores
        except Exception as error:  # one run's fault, whatever it is, must not cost the night's other runs
            cause = f"{type(error).__name__}: {first_line(error)}"
            swept.failures[name] = str(error) if isinstance(error, LlmcalError) else cause
            warn(f"{name} failed, and the sweep goes on: {swept.failures[name]}")
    return swept


def _values(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _name(run: RunConfig, models: list[Any]) -> str:
    """Name a run by its own settings, so that a sweep's lists can grow and its finished runs resume."""
    short = Path(str(run["model"])).name
    namesakes = {str(model) for model in models if Path(str(model)).name == short}
    parts = [short if len(namesakes) == 1 else f"{short}-{digest(run['model'])[:4]}"]
    has_own_shots = run["shots"] is None and any(map(is_harness_task, run["task"]))
    parts.append("default-shots" if has_own_shots else f"{run['shots'] or 0}-shot")
    if run["style"]:
        parts.append(run["style"])
    if run["chat"]:
        parts.append("chat")
    if run["instruction"]:
        parts.append(f"instruction-{digest(run['instruction'])[:4]}")
    return "_".join(map(file_stem, parts))
