"""Put records together: end to end, or side by side on the questions that they share."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from llmcal.errors import LlmcalError, first_few, flag, warn
from llmcal.record import provenance
from llmcal.record.features import OPTION, SAMPLING_TEMPERATURE, declared
from llmcal.record.prompts import PromptFormat, are_positions
from llmcal.record.scores import Kind, Scores

RowPair = tuple[np.ndarray, np.ndarray]  # some rows of one run, and some of another


def concat(parts: Sequence[Scores]) -> Scores:
    """Join one run's records end to end. What only some of them hold is a gap in the others."""
    if len(parts) == 1:
        return parts[0]
    if len({part.kind for part in parts}) > 1:
        raise LlmcalError("confidence alone cannot be pooled with scores of every option: keep them apart")
    grid = sorted({temperature for part in parts for temperature in part.sampling_temperatures})
    names = dict.fromkeys(name for part in parts for name in part.features)
    return Scores(
        np.concatenate([part.tasks for part in parts]),
        np.concatenate([part.ids.astype(object) for part in parts]),
        {name: _joined(name, parts, grid) for name in names},
        {task: prompt for part in parts for task, prompt in part.prompts.items()},
        provenance.merged([part.run for part in parts]),
        tuple(grid),
    )


def _joined(name: str, parts: Sequence[Scores], grid: list[float]) -> np.ndarray:
    """One feature of all the parts, padded to the most options and to their common grid."""
    feature = declared(name)
    sizes = {OPTION: max(part.logprobs.shape[1] for part in parts), SAMPLING_TEMPERATURE: len(grid)}
    widest = np.max([part.features[name].shape for part in parts if name in part.features], axis=0)
    shape = [sizes.get(axis, size) for axis, size in zip(feature.axes, widest[1:], strict=True)]
    joined = np.full((sum(map(len, parts)), *shape), feature.gap, feature.dtype)
    blocks = np.split(joined, np.cumsum([len(part) for part in parts[:-1]]))  # views of it
    for part, block in zip(parts, blocks, strict=True):
        if name in part.features:
            values = part.features[name]
            places: list[slice | list[int]] = [slice(size) for size in values.shape]
            if SAMPLING_TEMPERATURE in feature.axes:  # it is the last axis
                places[-1] = [grid.index(temperature) for temperature in part.sampling_temperatures]
            block[tuple(places)] = values
    return joined


def pool(parts: Sequence[Scores]) -> Scores:
    """Join scores that may stand together: one model's, and no task twice."""
    if not any(part.prompts for part in parts):
        raise LlmcalError("there are no scores")
    first = parts[0].run
    for part in parts[1:]:
        chat = any(prompt and prompt.chat for prompt in part.prompts.values())
        found = provenance.differences(first, part.run, chat)
        if any(one.kind == "model" for one in found) or bool(first.model) != bool(part.run.model):
            raise LlmcalError(f"cannot mix models: {first.model_label()} and {part.run.model_label()}")
        if problems := provenance.POOLING.refusals(found):
            raise LlmcalError(
                f"{first_few(parts[0].prompts)} and {first_few(part.prompts)} were scored in two ways "
                f"({problems[0]}), and no one calibrator fits both: score them again in the same way"
            )
        for doubt in provenance.POOLING.doubts(found):
            warn(f"scores that were made in two ways are pooled: {doubt}")
    widths = {part.features["hidden_state"].shape[1] for part in parts if "hidden_state" in part.features}
    if len(widths) > 1:
        raise LlmcalError(f"cannot mix models: their hidden states have the widths {first_few(widths)}")
    counts = Counter(task for part in parts for task in part.prompts)
    if twice := [task for task, count in counts.items() if count > 1]:
        raise LlmcalError(
            f"{first_few(twice)} is given twice, and two runs of one task are never pooled. If they hold "
            "other questions, give their files different names before they are scored"
        )
    return concat([_in_order_of(parts[0], part) for part in parts])


def _in_order_of(first: Scores, part: Scores) -> Scores:
    """Two tables may have the same labels' columns in another order. A prompt's order cannot be undone."""
    wanted, names = first.option_names, part.option_names
    if not wanted or not names or sorted(wanted) != sorted(set(names)) or any(part.prompts.values()):
        return part
    return part.with_options_at(np.array([names.index(name) for name in wanted]))


def refuse_other_label_lists(scores: Scores) -> None:
    """One fit cannot serve two versions of a list of labels. The fuller, or else the later, is current."""
    if scores.options is None or scores.option_names:
        return
    lists = {task: part.option_names for task, part in scores.by_task().items()}
    named = [(task, names) for task, names in lists.items() if names and not are_positions(names)]
    for (old, old_names), (new, names) in reversed(list(combinations(named, 2))):
        old_prompt, prompt = scores.prompts[old], scores.prompts[new]
        is_another_job = old_prompt and prompt and old_prompt.instruction != prompt.instruction
        if old_names == names or set(names).isdisjoint(old_names) or is_another_job:
            continue
        if set(names) < set(old_names):
            (old, old_names), (new, names), prompt = (new, names), (old, old_names), old_prompt
        step = "Give both tables a score for every label"
        if prompt:
            step = f"Score the file of {old} again: {_scoring_command(scores, old, prompt, names)}"
        raise LlmcalError(
            f"{old} has the labels {first_few(old_names)}, and {new} has {first_few(names)}, so one fit "
            f"cannot serve both. If they are two jobs, pass --per-task. {step}"
        )


def _scoring_command(scores: Scores, task: str, prompt: PromptFormat, labels: list[str]) -> str:
    words = ["llmcal", "score", "--model", scores.run.model or "MODEL", "--task", f"{task}.csv"]
    words += ["--labels", ",".join(labels), "--style", prompt.style]
    words += ["--instruction", prompt.instruction] if prompt.instruction else []
    words += ["--base-url", scores.run.settings["base_url"]] if scores.run.is_served else []
    words += ["--shots", str(len(prompt.shots))] if prompt.shots else []
    for name, value in scores.run.columns.items():
        words += [flag(name), ",".join(value) if isinstance(value, list) else value]
    words += [] if scores.labelled[scores.tasks == task].all() else ["--unlabelled"]
    words += ["--chat"] if prompt.chat else []
    words += ["--hidden-states"] if "hidden_state" in scores.features else []
    return shlex.join([*words, "--out", f"runs/{task}-again"])


def same_questions(first: Scores, second: Scores) -> Iterator[tuple[tuple[str, str], np.ndarray, np.ndarray]]:
    """For each task that two runs share: its name in each, and the rows of each that match."""
    ours, theirs = first.task_rows(), second.task_rows()
    pairs = [(name, name) for name in theirs if name in ours]
    if len(ours) == len(theirs) == 1:  # two tables, each named after its file
        pairs = list(zip(ours, theirs, strict=True))
    for our_name, their_name in pairs:
        left, right = _same_rows(first, second, (ours[our_name], theirs[their_name]))
        if len(left):
            yield (our_name, their_name), left, right


def _same_rows(first: Scores, second: Scores, rows: RowPair) -> RowPair:
    """Match the rows of two runs by their text, or else by their id."""
    if "fold_key" in first.features and "fold_key" in second.features:
        left, right = _matched(first.features["fold_key"], second.features["fold_key"], rows)
        if len(left) or (first.options is not None and second.options is not None):
            return left, right
    left, right = _matched(first.ids, second.ids, rows)
    if first.kind is second.kind is Kind.OPTIONS:  # if any label differs, these are not the same questions
        can_tell = (first.labelled[left] & second.labelled[right]).any()
        are_same = not other_labels(first, second, left, right).any()
        are_same = are_same and (can_tell or not are_misaligned(first.ids, second.ids))
    elif first.ids.dtype == object and second.ids.dtype == object:  # these are no bare row numbers
        are_same = True
    elif first.questions is not None and second.questions is not None:
        # A table has no options, so its fold keys are not a scored run's.
        return _matched(first.questions, second.questions, rows)
    elif "accepted" in first.features and "accepted" in second.features:
        # Row numbers need the same right answers beside them, and not one answer throughout.
        ours, theirs = first.features["accepted"][left], second.features["accepted"][right]
        are_same = list(ours) == list(theirs) and len(set(map(str, ours))) > 1
    else:
        are_same = False
    return (left, right) if are_same else (left[:0], right[:0])


def are_misaligned(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two tables' ids are only row numbers, and one is longer. Any row may be the missing one."""
    if len(first) == len(second) or (first.dtype == object and second.dtype == object):
        return False
    return all(str(name) == str(row) for ids in (first, second) for row, name in enumerate(ids))


def other_labels(first: Scores, second: Scores, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each pair of rows, whether both have a label, and those differ."""
    pairs = zip(_right_answers(first, left), _right_answers(second, right), strict=True)
    differ = np.array([bool(ours and theirs) and ours.isdisjoint(theirs) for ours, theirs in pairs], bool)
    if Kind.CONFIDENCE in (first.kind, second.kind):
        return differ & (first.kind is second.kind)
    # One run may name the options by their letters, and the other by their text. Then positions agree.
    has_moved = first.labels[left] != second.labels[right]
    return differ if (differ & has_moved).any() else np.zeros_like(differ)


def _right_answers(scores: Scores, rows: np.ndarray) -> list[set[str]]:
    """Each row's right answers by name, as two runs may list the options in another order."""
    if scores.kind is Kind.CONFIDENCE:
        accepted = scores.features.get("accepted", np.full(len(scores), None))
        return [{text.casefold() for text in texts or ()} for texts in accepted[rows]]
    options = [None] * len(rows) if scores.options is None else scores.options[rows]
    return [
        {names[label] if names and label >= 0 else str(label)} if is_labelled else set()
        for names, label, is_labelled in zip(options, scores.labels[rows], scores.labelled[rows], strict=True)
    ]


def _matched(first: np.ndarray, second: np.ndarray, rows: RowPair) -> RowPair:
    """The k-th row with some key in one run goes with the k-th in the other."""

    def numbered(keys: np.ndarray, among: np.ndarray) -> dict[tuple[str, int], int]:
        seen: Counter[str] = Counter()
        found = {}
        for row, key in zip(among.tolist(), map(str, keys[among]), strict=True):
            found[key, seen[key]] = row
            seen[key] += 1
        return found

    others = numbered(second, rows[1])
    pairs = [(row, others[key]) for key, row in numbered(first, rows[0]).items() if key in others]
    left, right = np.array(pairs, int).reshape(-1, 2).T
    return left, right
