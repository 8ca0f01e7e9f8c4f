"""`label`: draw the rows to label, onto a sheet that can be handed to a colleague."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from llmcal.calibration.recipes import Fitter, default_method, method_for, simplest_method
from llmcal.calibration.samples import labelled
from llmcal.data.keys import CLIENT_ID, CUT, DRAWN, Key, OutgrownError, Rows, lots
from llmcal.data.predictions import PredictionTable
from llmcal.data.question_files import find_layout, open_table, to_questions
from llmcal.data.reading import NoHeaderError, as_sources
from llmcal.data.sources import Source, paths_among, read_source, rows_of, with_keys
from llmcal.data.table import Table
from llmcal.data.writing import (
    CELL_CHARACTERS,
    NOT_IN_XML,
    ChangedError,
    RowList,
    add_rows,
    check_unchanged,
    content_of,
    flat,
    table_output,
    table_suffix,
    write_table,
    written_texts,
)
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.keywords import public, settled
from llmcal.record.answers import CALIBRATOR_COLUMN
from llmcal.record.files import PathLike, check_output
from llmcal.record.labels import Draw, Labels
from llmcal.record.scores import Kind, Scores
from llmcal.report.next_steps import Step, arguments, to_score
from llmcal.risk.evidence import Evidence
from llmcal.risk.pool import Pool, first_part_problem
from llmcal.risk.rare_labels import LabelStanding, protected, rare_labels, recalls_of, standing
from llmcal.risk.splits import Plan, TooFewError, split_labels
from llmcal.serving.answer_files import answer_tables, are_logs, named_options
from llmcal.settings import (
    LabelFlags,
    LabelSettings,
    QuestionColumns,
    SourceSettings,
    TableColumns,
    TaskSettings,
    changed,
)

DELTA = 0.05
TARGETS = (0.05, 0.1, 0.2)
FEW_ANSWERS = 20  # up to so many distinct answers are taken for labels, and are listed
RIGHT_ANSWER = "the right answer"


class Sheet(RowList):
    """The rows of a sheet. Printing it says where things stand."""

    status: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.status)


@dataclass(frozen=True)
class _Candidates:
    """All the rows that could be labelled."""

    rows: Rows
    shown: dict[str, list[Any]]  # what a labeller needs to see, by header
    wanted: str = RIGHT_ANSWER  # what the labeller is asked to write
    source: Scores | PredictionTable | None = None  # where the model's own scores are known
    is_current: np.ndarray | bool = True  # False where a calibrator that has since been replaced answered
    calibrator: str | None = None  # the name of the one that answered, in `predict` or the service


@public
def label(
    source: Source | Sequence[PathLike], *, n: int, out: PathLike, **settings: Unpack[LabelSettings]
) -> Sheet:
    """Draw rows to label onto a sheet, or add rows to it. What has been typed into it stays.

    Parameters
    ----------
    source : Scores, path or DataFrame, or a list of paths
        A file of questions, scores, a table of predictions, or the service's logs.
    n : int
        How many rows to add. With 0, it only says where things stand.
    out : path
        The sheet, such as a .csv or .xlsx file.

    Examples
    --------
    >>> print(llmcal.label("runs/smol", n=10, out="sheet.csv"))
    """
    sources = as_sources(source)
    if not isinstance(n, int | np.integer) or n < 0:
        raise LlmcalError(f"n must be a number of rows, or 0 to see where things stand, not {n!r}")
    table_suffix(out)
    check_output(out, table_output("a sheet of `llmcal label`", lambda keys: DRAWN in keys), sources)
    design = Draw(0, settings["seed"], settings["max_error"])
    before = content_of(out)  # nothing is written if somebody saves the sheet from here on
    sheet = _existing(out, design) if before else None
    candidates = _candidates(sources, sheet, settings)
    pool, status = _pool(candidates.source, sheet, settings) if candidates.source else (None, [])
    added = _new_rows(candidates, sheet, pool, design, min(n, len(candidates.rows.ids)), out)
    try:
        if added and sheet and before:
            add_rows(sheet.table, added, before)
        elif added:
            check_unchanged(out, before)
            write_table(out, added, for_spreadsheet=True)
    except ChangedError as error:
        raise LlmcalError(f"{error}, so no row was added. Run the same command again") from error

    result = Sheet([*(_typed_rows(sheet.table) if sheet else []), *added])
    filled = sum(map(bool, sheet.labels.texts)) if sheet else 0
    result.status = [f"{out} has {len(result):,} rows: {len(added):,} are new, and {filled:,} have a label."]
    reached: list[dict[str, Any]] = []
    if pool and pool.labels.sheet and (pool.labels.is_option & pool.scores.answered).any():
        standing, reached = _standing(pool)
        result.status += standing
    elif not added:
        result.status += status
    if filled < len(result):
        result.status.append(
            f"Fill in its column `label` with {candidates.wanted}, from the top, and skip no row."
        )
    result.status += ["", str(_next_step(candidates, sources, out, settings, reached))]
    return result


def _existing(out: PathLike, design: Draw) -> Key:
    sheet = Key(out)
    for draw in sheet.draws:
        if (draw.seed, draw.max_error) != (design.seed, design.max_error):
            how = f"with --max-error {draw.max_error:g}" if draw.max_error else "without --max-error"
            raise LlmcalError(
                f"{out} was drawn {how}, and with --seed {draw.seed}. Give the same, or start another sheet"
            )
    return sheet


def _pool(
    source: Scores | PredictionTable, sheet: Key | None, settings: LabelSettings
) -> tuple[Pool, list[str]]:
    """The model's scores with the sheet's labels alone, and any reason why those cannot be used yet."""
    status = []
    if sheet and any(sheet.labels.texts) and not sheet.deleted:
        try:
            (scores,) = with_keys([source], [sheet], settings)
            labels = Labels.of(scores)
            return Pool.join(labels.without(~labels.on_sheet).beside(scores)), []
        except OutgrownError as error:
            status = [f"{error}."]
    scores = source if isinstance(source, Scores) else source.finished(source.scores)
    return Pool.join(scores.without_labels()), status


def _new_rows(
    candidates: _Candidates, sheet: Key | None, pool: Pool | None, design: Draw, count: int, out: PathLike
) -> list[dict[str, Any]]:
    """The cells of the rows to add. Those that were deleted from the sheet come back first."""
    rows = candidates.rows
    by_task = sheet.names_tasks if sheet else len(set(rows.tasks)) > 1
    rows.refuse_restarting_ids(by_task)
    on_sheet, taken = np.zeros(len(rows.ids), bool), set()
    if sheet:
        on_sheet = np.array([place is not None for place in sheet.match([rows])[0].places])
        taken = {draw.number for draw in sheet.draws}
    last = max(taken, default=0)
    if sheet and last > len(taken) + len(rows.ids):
        is_last = np.array([draw.number == last for draw in sheet.draws])
        sheet.table.flag(is_last, f"there are too few rows for a draw {last}: put its {DRAWN} back as it was")
        sheet.table.refuse_problems()
    numbers = sorted(set(range(1, last + count + 1)) - taken)

    if not design.max_error:
        order = np.unique(lots(rows.tasks if by_task else None, rows.ids, design.seed), return_index=True)[1]
        is_free = ~on_sheet & candidates.is_current
        drawn = [(row, 1.0) for row in order[is_free[order]][: len(numbers)]]
    elif pool:
        strata, order = pool.strata(design)
        places = strata.next_rows(len(numbers), on_sheet[order], design.max_error, DELTA)
        drawn = [(order[place], width) for place, width in places]
    else:
        raise LlmcalError(
            "--max-error picks the rows that the model is surest of, so it needs the model's own scores"
        )

    added = []
    for (row, width), number in zip(drawn, numbers, strict=False):
        cells: dict[str, Any] = {"id": str(rows.ids[row])} | ({"task": rows.tasks[row]} if by_task else {})
        cells |= {header: _shown_cell(column[row], out) for header, column in candidates.shown.items()}
        cells |= {"label": None, DRAWN: str(replace(design, number=number, width=width))}
        if sheet:  # its columns stay as the labeller left them
            cells = {header: cells.get(key) for key, header in sheet.table.names.items()}
        added.append(cells)
    return added


def _shown_cell(value: Any, path: PathLike) -> Any:
    """A text for the labeller to read, less what the sheet's file cannot hold."""
    if not isinstance(text := flat(value), str):
        return value
    shown = NOT_IN_XML.sub("\ufffd", text)
    units = shown.encode("utf-16-le")  # Excel counts an emoji as two characters
    if table_suffix(path) == ".xlsx" and len(units) > 2 * CELL_CHARACTERS:
        shown = units[: 2 * (CELL_CHARACTERS - len(CUT))].decode("utf-16-le", "ignore") + CUT
    return value if shown == text else shown


def _typed_rows(table: Table) -> list[dict[str, Any]]:
    columns = {header: written_texts(table, key) for key, header in table.names.items()}
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _wanted(labels: Sequence[str] | None, answers: Iterable[str | None] | None) -> str:
    """What to write for a label, given the known labels and the model's answers, where those are known."""
    if answers is None:
        return "true where the model's answer was right, and false where it was not"
    if labels:
        return f"one of {first_few(labels, 100)}"
    given = sorted(set(filter(None, answers)))
    if 0 < len(given) <= FEW_ANSWERS:
        return f"{RIGHT_ANSWER}, spelt as the model's are ({first_few(given, FEW_ANSWERS)})"
    return RIGHT_ANSWER


def _standing(pool: Pool) -> tuple[list[str], list[dict[str, Any]]]:
    """Says how much the calibrator that `fit` would write now can answer, and lists the targets in reach."""
    if problem := first_part_problem(pool.scores):
        return [f"{problem}."], []
    batch = labelled(pool.scores).pooled
    method = simplest_method(batch) if pool.surest_for else default_method(batch)
    plan = Plan(has_threshold=True, rejects_unfamiliar=False if pool.surest_for else None)
    try:
        evidence = Evidence(split_labels(Fitter(batch), method_for(method), plan), pool)
    except TooFewError:
        return [], []
    lines, reached = [], []
    minded = [] if pool.surest_for else rare_labels(pool)
    for target in [pool.surest_for] if pool.surest_for else TARGETS:
        rule = protected(evidence, target, DELTA)
        share, recalls = evidence.share_answered(rule), recalls_of(rule)
        minded += recalls
        part = f"about {share:.0%} of the pool" if share else "none of the pool yet"
        also = "".join(f", and a recall of {recall:.0%} for {label}" for label, recall in recalls.items())
        lines.append(f"With at most {100 * target:g}% wrong{also}, the model can answer {part}.")
        reached += [{"max_error": target, "min_recall": recalls or None}] if share else []
    return lines + [_of_label(standing(evidence, label, DELTA)) for label in dict.fromkeys(minded)], reached


def _of_label(found: LabelStanding) -> str:
    recalls = []
    for cost in found["costs"]:
        if (left := cost["left_to_people"]) is None:
            recalls.append(f"{cost['recall']:.0%} needs {cost['rows_needed']} of them")
        else:
            recalls.append(f"{cost['recall']:.0%} leaves {left:.0%} of all rows to people")
    precision = "No precision can be guaranteed yet"
    if best := found["guaranteed_precision"]:
        precision = f"A precision of {best:.0%} can be guaranteed"
    return f"{found['label']} has {found['n']:,} rows. A recall of {'; '.join(recalls)}. {precision}."


def _next_step(
    candidates: _Candidates,
    sources: list[Any],
    out: PathLike,
    settings: LabelSettings,
    reached: list[dict[str, Any]],
) -> Step:
    """`reached` has the settings of `fit` that the sheet's labels can guarantee already."""
    paths = paths_among(sources) or ["SOURCE"]
    if candidates.calibrator:
        file = f"{candidates.calibrator}.json"  # the answers do not record where it is
        words = arguments(paths, {"calibrator": file if Path(file).exists() else "FILE", "answer_key": out})
        return Step("Test the guarantees on it, with the calibrator that gave these answers.", "check", words)
    if not candidates.source:
        given = changed(settings, LabelFlags) | {"id_column": None}  # the sheet has a column `id`
        return to_score([out], Path(out).stem, given, "Score the filled sheet, with this model or your own.")
    given = {"answer_key": out} | changed(settings, TableColumns, LabelFlags)
    if reached or settings["max_error"]:
        target = reached[0] if reached else {"max_error": settings["max_error"]}
        words = arguments(paths, given | target | {"out": "calibrator.json"})
        return Step("The same command adds more rows. You may stop after any round, and fit.", "fit", words)
    words = arguments(paths, given)
    return Step("See what the labels show. The same command as before adds more rows.", "report", words)


def _candidates(sources: list[Any], sheet: Key | None, settings: LabelSettings) -> _Candidates:
    """Reads the source, of whichever kind it is."""
    if tables := answer_tables(sources):
        return _of_answers(list(tables), are_logs(sources))
    if changed(settings, QuestionColumns):
        return _of_questions(sources[0], settings)
    reading = settled(SourceSettings, changed(settings, TableColumns, LabelFlags))
    try:
        found = read_source(sources[0], reading, [sheet] if sheet and any(sheet.labels.texts) else None)
    except NoHeaderError:
        return _of_questions(sources[0], settings)
    scores = found if isinstance(found, Scores) else found.scores
    contexts = [json.loads(text or "{}") for text in scores.features.get("context", ())]
    columns = {"question": found.questions}
    for name in dict.fromkeys(chain(*contexts)):
        columns[name] = [context.get(name) for context in contexts]
    columns["options"] = None if scores.option_names else scores.options
    shown = {key: list(cells) for key, cells in columns.items() if cells is not None}
    answers = scores.features.get("answer", None if scores.kind is Kind.CONFIDENCE else ())
    return _Candidates(rows_of(found), shown, _wanted(scores.option_names, answers), found)


def _of_answers(tables: list[Table], is_log: bool) -> _Candidates:
    """The model's own answers are not shown, as they would sway the labeller."""

    def column(key: str) -> list[Any]:
        return [cell for table in tables for cell in _cells(table, key)]

    digests = column(CALIBRATOR_COLUMN)
    # The service names a calibrator after its file. `predict` does not record the file.
    names = column("name") if is_log else ["calibrator"] * len(digests)
    by_time = np.argsort([time or "" for time in column("time")], kind="stable")
    latest = {names[row]: digests[row] for row in by_time.tolist()}
    is_current = np.array([latest[name] == digest for name, digest in zip(names, digests, strict=True)])
    if outdated := np.sum(~is_current):
        warn(f"{outdated:,} answers are of a calibrator that was replaced later, and are not drawn")
    columns = {key: column(key) for key in (CLIENT_ID, "question", "context", "options")}
    shown = {key: cells for key, cells in columns.items() if any(cells)}
    rows = Rows(np.array(column("task"), object), np.array(column("id"), object), shown.get("question"))
    answers = column("answer") if "answer" in tables[0].names else None
    wanted = RIGHT_ANSWER if "options" in shown else _wanted(named_options(tables[0]), answers)
    return _Candidates(rows, shown, wanted, is_current=is_current, calibrator=names[by_time[-1]])


def _cells(table: Table, key: str) -> list[Any]:
    if key not in table.names:
        return [None] * len(table)
    return table.cells(key) if table.typed else written_texts(table, key)


def _of_questions(source: Any, settings: LabelSettings) -> _Candidates:
    """The questions get the ids that `llmcal score` gives them."""
    reading = settled(TaskSettings, changed(settings, QuestionColumns, LabelFlags) | {"unlabelled": True})
    table = open_table(source, reading)
    if not find_layout(table, reading).options:
        reading["style"] = "open"
    file = to_questions(table, reading)
    questions = file.questions
    shown: dict[str, list[Any]] = {"question": [question.text for question in questions]}
    shown |= {name: [question.context[name] for question in questions] for name in file.layout.context}
    if file.layout.options:
        shown["options"] = [question.options for question in questions]
    tasks = np.array([question.group or table.stem for question in questions], object)
    ids = np.array([question.id for question in questions], object)
    return _Candidates(Rows(tasks, ids, shown["question"]), shown)
