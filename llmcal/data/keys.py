"""Labels as people wrote them, and answer keys: tables of `id` and `label` for rows kept elsewhere.

A sheet is an answer key that `llmcal label` drew. Its column `drawn` gives each row's sampling design.
Here a `place` is a position in the table of labels, and a `row` is a position among the scores.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llmcal.data.columns import EXPORTED, flag_rejected, has_verdicts, label_texts, refuse_rivals
from llmcal.data.reading import InMemory, as_sources, from_columns, read_table
from llmcal.data.table import ColumnUse, Roles, Table, column_key
from llmcal.data.writing import written_texts
from llmcal.errors import LlmcalError, first_few, tell, warn
from llmcal.record.files import PathLike
from llmcal.record.labels import Design, Draw, Labels
from llmcal.settings import SourceSettings

# For each role, the names of the first rank, then those that count only where none of the first is there.
ID = ("id",), ("custom_id", "question_id")
LABEL = (
    ("label",),
    ("labels", "true_label", "y_true", "gold", "gold_label", "target", "ground_truth", "actual", "true", "y"),
)
CORRECT = ("correct",), ("is_correct", "correctness")
TEXT = ("question",), ("text",)
CLIENT_ID = "client_id"  # in the service's log: the id that a client gave its question
DRAWN = "drawn"
CUT = " […]"  # ends a text that is too long for a workbook's cell
IDS_BY_PLACE = "Without an id column, rows go by their place in the file"
_SAVED_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")
# What a spreadsheet makes of an id that it takes for a date, or for a number of more than 15 digits.
_DATE_OR_ROUNDED = re.compile(
    r"(?i)\d+[-/. ][a-z]{3}([-/. ]\d+)?|[a-z]{3}[-/. ]\d+|\d+([-/.]\d+){2}([ T].*)?|[\d.,]+e\+?\d+|\d{15,}0"
)


class OutgrownError(LlmcalError):
    """A sheet is no random sample of these rows until more are drawn."""


class Rows(NamedTuple):
    """One source's rows, with all that an answer key can be matched by."""

    tasks: np.ndarray
    ids: np.ndarray
    questions: Sequence[str | None] | np.ndarray | None = None
    scores: np.ndarray | None = None  # whatever the model gave, for rows without text

    def refuse_restarting_ids(self, by_task: bool) -> None:
        """A sheet names a row by its id, so only copies of one row may share an id."""
        tasks = self.tasks if by_task else [""] * len(self.ids)
        names = list(zip(tasks, map(str, self.ids), strict=True))
        contents = self.scores if self.questions is None else self.questions
        if contents is None or len(set(names)) == len(names):
            return
        first: dict[tuple[str, str], str] = {}
        for name, content in zip(names, map(str, contents), strict=True):
            if first.setdefault(name, content) != content:
                raise LlmcalError(
                    f"the id {name[1]} is given to different rows, as when two exports each count from the "
                    "start, so a sheet cannot tell them apart. Give every row an id of its own, or pass "
                    "--id-column none and draw a new sheet"
                )


@dataclass(frozen=True)
class LabelColumn:
    """A column of labels, lined up with the rows that they are for."""

    table: Table
    column: str
    are_marks: bool  # they say right or wrong, and do not give the right answer
    places: Sequence[int | None]  # for each row, where its label stands in the table
    draws: Sequence[Draw | None] = ()  # if the table is a sheet, for each of its rows
    skipped: Sequence[bool] = ()  # likewise: the row is blank, though a later draw has a label
    are_answers: bool = False  # another model gave them, as an option's text if it knew that

    @classmethod
    def beside(cls, table: Table, column: str, are_marks: bool = False) -> "LabelColumn":
        """The labels of the table's own rows."""
        return cls(table, column, are_marks, range(len(table)))

    @classmethod
    def of_answers(cls, texts: list[str]) -> "LabelColumn":
        table = from_columns("the other model's answers", [("label", texts)])
        return replace(cls.beside(table, "label"), are_answers=True)

    @cached_property
    def texts(self) -> list[str]:
        """A row without a label has an empty text."""
        cells = self.table.cells(self.column) if self.table.typed else written_texts(self.table, self.column)
        return self.lined_up(label_texts(cells), "")

    @property
    def is_filled(self) -> np.ndarray:
        return np.array(self.texts, object) != ""

    @property
    def role(self) -> str:
        return "marks of right and wrong" if self.are_marks else "truth"

    @cached_property
    def numbers(self) -> list[int]:
        """The line of each label in its file."""
        return self.lined_up(self.table.numbers, 0)

    def lined_up(self, values: Sequence[Any], gap: Any) -> list[Any]:
        """Given a value for each of the table's rows, returns one for each row that the labels are for."""
        return [gap if place is None else values[place] for place in self.places]

    def correcting(self, earlier: Labels, truth: np.ndarray) -> Labels:
        """Lays these labels, read as `truth`, over earlier ones, and says how many they change."""
        later = Labels.plain(truth)
        if self.draws:
            draws = np.array(self.lined_up(self.draws, None), object)
            skipped = np.array(self.lined_up(self.skipped, False), bool)
            later = replace(later, draws=draws, skipped=skipped)
        if changed := int(np.sum(earlier.known & later.known & (earlier.truth != truth))):
            warn(f"{self.table.path} corrects {changed:,} earlier label(s)")
        labels = earlier.corrected_by(later)
        if lines := sorted(set(np.array(self.numbers)[labels.skipped & later.skipped].tolist())):
            warn(
                f"{self.table.path}: {len(lines):,} row(s) are blank, though later ones are filled "
                f"({self.table.unit} {first_few(lines, 20)}). Skipping hard rows flatters the model, so a "
                "guarantee counts them as errors"
            )
        return labels


class Key:
    """An answer key. `id_column` may be meant for the scores, so the key's own ids win over `none`."""

    def __init__(
        self, path: PathLike | InMemory, id_column: str | None = None, for_logs: bool = False
    ) -> None:
        names = (*ID, (CLIENT_ID,)) if for_logs else ID
        known = set(chain(*names))
        table = read_table(path, lambda keys: id_column or known & set(keys), "the columns id and label")
        id_key = table.find(id_column if table.holds(id_column) else None, names, "--id-column")
        column = _label_column(table)
        if not column or not (id_key or column_key(id_column or "") == "none"):
            raise LlmcalError(f"{path} needs the columns id and label; it has {table.listing}")
        flag_rejected(table, column)
        self.path, self.table = table.path, table
        # Its ids may be the clients' own, unless they are row numbers or stand beside a column of those.
        has_one_kind_of_id = bool(id_key) and CLIENT_ID not in table.names
        self.takes_client_ids = for_logs and (id_key == CLIENT_ID or has_one_kind_of_id)
        self.is_sheet, self.names_tasks = table.holds(DRAWN), table.holds("task")
        if not self.is_sheet and column in chain(*LABEL):
            refuse_rivals(table, column, LABEL[1])
        self.draws = read_draws(table)
        labels = LabelColumn.beside(table, column, are_marks=column in chain(*CORRECT))
        filled = list(zip(self.draws, labels.texts, strict=False))
        self._last_filled = max((draw.number for draw, text in filled if text), default=0)
        skipped = [not text and draw.number < self._last_filled for draw, text in filled]
        self.labels = replace(labels, draws=self.draws, skipped=skipped)

        self._ids = written_texts(table, id_key) if id_key else list(map(str, range(len(table))))
        self._tasks = written_texts(table, "task") if self.names_tasks else [""] * len(table)
        text_key = table.find(None, TEXT)
        self._questions = written_texts(table, text_key) if text_key else [""] * len(table)
        roles: Roles = {labels.role: [column], "id": [id_key], "question": [text_key]}
        roles |= {"task": [table.column(["task"])], "sampling design": [table.column([DRAWN])]}
        tell(f"{Path(table.path).name} {ColumnUse.of(table, roles)}")
        # The places of each id: one for each question that stands beside it.
        self._places: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        for place, (task, name, text) in enumerate(zip(self._tasks, self._ids, self._questions, strict=True)):
            first = self._places[self._name(task, name)].setdefault(_words(text), place)
            if labels.texts[first] != labels.texts[place]:
                table.problems.append((table.numbers[place], f"the id {name} has two different labels"))
        table.refuse_problems()

    @property
    def deleted(self) -> list[int]:
        """The numbers of a sheet's draws that are gone, though a later one has a label."""
        return sorted(set(range(1, self._last_filled)) - {draw.number for draw in self.draws})

    @property
    def is_surest(self) -> bool:
        return any(draw.design is Design.SUREST for draw in self.draws)

    def lots(self, rows: Rows) -> np.ndarray:
        """The order in which this sheet draws from these rows."""
        seed = self.draws[0].seed if self.draws else 0
        return lots(rows.tasks if self.names_tasks else None, rows.ids, seed)

    def mentions(self, rows: Rows) -> np.ndarray:
        """(n,) bool: the rows whose id or text is in this key."""
        found = np.array([name in self._places for name in map(self._name, rows.tasks, rows.ids)])
        if rows.questions is not None and (texts := set(filter(None, self._questions))):
            found |= [text in texts for text in rows.questions]
        return found

    def match(self, sources: Sequence[Rows], unlabelled: Sequence[bool] = ()) -> list[LabelColumn]:
        """Lines its labels up with the rows of each source. An id may repeat within a task, as copies do.

        Where several sources use the same ids, and nothing else tells them apart, the key is for those that
        are `unlabelled` in part.
        """
        doubted: set[int] = set()
        found = [self._by_id(rows, doubted) for rows in sources]
        wanted = set(chain(*compress(found, unlabelled))) - {None}
        for places, lacks_labels in zip(found, unlabelled, strict=False):
            if not lacks_labels and wanted.intersection(places):
                places[:] = [None] * len(places)
        strays = {place for one in self._places.values() for place in one.values()}.difference(*found)
        advice = f": is this the key of these rows? {IDS_BY_PLACE}, so put back any that were deleted"
        for place in sorted(strays & doubted):
            cause = f"its question is not that of the id {self._ids[place]}{advice}"
            self.table.problems.append((self.table.numbers[place], cause))
            advice = ""  # it is given once
        self.table.refuse_problems()
        for rows, places in zip(sources, found, strict=True):
            self._by_text(rows, places, strays)
        self._refuse_shared_ids(sources, found)
        self._mind_strays([self._ids[place] for place in sorted(strays)], sources)
        return [replace(self.labels, places=places) for places in found]

    def as_sample(self, rows: Rows, column: LabelColumn) -> LabelColumn:
        """Keeps those of a random sheet's labels that are a random sample of all these rows.

        A sheet takes the rows with the lowest lots. If the pool has grown since, some new rows have lower
        lots than rows on the sheet, and the sample ends at the first of them.
        """
        on_sheet = np.array([place is not None for place in column.places])
        if not self.is_sheet or self.is_surest or not on_sheet.any():
            return column
        rows.refuse_restarting_ids(self.names_tasks)
        if on_sheet.all():
            return column
        order = np.unique(self.lots(rows), return_index=True)[1]
        is_done = column.is_filled | column.lined_up(column.skipped, False)
        done = int(is_done[order].sum())
        size = int(np.append(is_done[order], False).argmin())  # the draws before the first that is not done
        if size < done / 2:
            missing = int(np.sum(~on_sheet[order[:done]]))
            step = f"run the same `llmcal label` with `--n {missing}`, and fill those in"
            raise OutgrownError(
                f"{self.path} was not drawn from all of these rows, as when the pool has grown since, so it "
                f"cannot speak for them. To make it a sample of them all, {step if missing else 'fill it in'}"
            )
        if size < done:
            warn(
                f"{self.path} was begun on a smaller pool. Of its {done:,} labels, {size:,} are a random "
                "sample of all these rows, and only those are used. The others count again as the sheet grows"
            )
        # The draws are numbered anew, in the order in which they are a sample of this pool.
        numbers = {column.places[row]: number for number, row in enumerate(order[:size].tolist(), 1)}
        draws = [replace(draw, number=numbers.get(place, 0)) for place, draw in enumerate(self.draws)]
        places = [place if place in numbers else None for place in column.places]
        return replace(column, places=places, draws=draws)

    def _by_id(self, rows: Rows, doubted: set[int]) -> list[int | None]:
        """Each row's place in the key. A place with its id and another text is added to `doubted`."""
        questions = [None] * len(rows.ids) if rows.questions is None else rows.questions
        known, found = set(questions), []
        for task, name, text in zip(rows.tasks, rows.ids, questions, strict=True):
            match = None
            for place in self._places.get(self._name(task, name), {}).values():
                ours = self._questions[place]
                # A key that is no sheet may reword its texts. It is doubted only for another row's text.
                is_comparable = text and ours and (self.is_sheet or ours in known)
                if is_comparable and not is_same_text(ours, text or ""):
                    doubted.add(place)
                elif match is None:
                    match = place
            found.append(match)
        return found

    def _by_text(self, rows: Rows, places: list[int | None], strays: set[int]) -> None:
        """Gives each of the `strays`, whose id a spreadsheet may have changed, to a row with its text."""
        waiting = defaultdict(list)
        for place in strays:
            if words := _words(self._questions[place]):
                waiting[self._tasks[place], words].append(place)
        if not waiting or rows.questions is None:
            return
        for row in np.argsort(self.lots(rows)).tolist():
            task = rows.tasks[row] if self.names_tasks else ""
            if places[row] is None and (candidates := waiting.get((task, _words(rows.questions[row] or "")))):
                places[row] = place = candidates.pop()
                strays.remove(place)

    def _refuse_shared_ids(self, sources: Sequence[Rows], found: list[list[int | None]]) -> None:
        tasks, texts = defaultdict(set), defaultdict(set)
        for rows, places in zip(sources, found, strict=True):
            for row, place in enumerate(places):
                if place is not None:
                    tasks[place].add(rows.tasks[row])
                    texts[place].add("" if rows.questions is None else _words(rows.questions[row] or ""))
        if not tasks:
            raise LlmcalError(f"{self.path} has no label for these rows: its ids are {first_few(self._ids)}")
        for place, names in tasks.items():
            if len(names) > 1:
                raise LlmcalError(
                    f"several tasks use the same ids ({self._ids[place]} fits a row of each of "
                    f"{first_few(sorted(names))}), so {self.path} needs a task column too"
                )
            if len(texts[place] - {""}) > 1:
                raise LlmcalError(
                    f"the id {self._ids[place]} is given to different questions, so {self.path} needs a "
                    "question column too"
                )

    def _mind_strays(self, strays: list[str], sources: Sequence[Rows]) -> None:
        """A key may hold more rows than were scored. But a label whose id was changed must not be lost."""
        if not strays:
            return
        said = f"{self.path}: {len(strays):,} of its ids match no question to label, such as "
        is_usual = all(_DATE_OR_ROUNDED.fullmatch(str(name)) for rows in sources for name in rows.ids)
        if (changed := [name for name in strays if _DATE_OR_ROUNDED.fullmatch(name)]) and not is_usual:
            raise LlmcalError(
                f"{said}{first_few(changed, 3)}. A spreadsheet seems to have turned them into dates or "
                "rounded numbers. Put them back as text, or add a question column"
            )
        if self.is_sheet and not any(self._questions):  # no text shows that the other ids are right
            raise LlmcalError(f"{said}{first_few(strays, 3)}. It was drawn from other rows")
        warn(said + first_few(strays, 3))

    def _name(self, task: str, name: object) -> tuple[str, str]:
        """A spreadsheet saves the id 007 as 7, or as 7.0."""
        number = _SAVED_NUMBER.fullmatch(str(name)) if self.is_sheet else None
        return task if self.names_tasks else "", number[1] if number else str(name)


def read_keys(settings: SourceSettings, for_logs: bool = False) -> list[Key]:
    """Returns the keys in the order in which they were given, as a later one corrects an earlier one."""
    sources = as_sources(settings["answer_key"] or [], "answer_key")
    keys = [Key(source, settings["id_column"], for_logs) for source in sources]
    for key in keys:
        if not any(key.labels.texts):
            header = key.table.names[key.labels.column]
            raise LlmcalError(f"{key.path} holds no label yet: fill in its column {header}")
        if key.deleted:
            raise LlmcalError(
                f"{key.path} lacks draw {first_few(key.deleted)}. Leaving out hard rows would flatter the "
                "model: the same `llmcal label` puts them back"
            )
    return keys


def read_draws(table: Table) -> list[Draw]:
    """Returns a draw for each row of a sheet, and an empty list for any other table."""
    if not table.column([DRAWN]):
        return []
    draws = [Draw.read(text) for text in table.texts(DRAWN)]
    table.flag([draw is None for draw in draws], f"its {DRAWN} was changed: put it back as it was")
    table.refuse_problems()
    return list(filter(None, draws))


def lots(tasks: Iterable[str] | None, ids: Sequence[object] | np.ndarray, seed: int) -> np.ndarray:
    """(n,): rows are drawn in this order. A row keeps its lot when the pool grows or is renamed."""
    pairs = zip([""] * len(ids) if tasks is None else tasks, ids, strict=True)
    names = (f"{seed} {task} {name}".encode() for task, name in pairs)
    return np.array([int.from_bytes(blake2b(name, digest_size=8).digest()) for name in names], np.uint64)


def is_same_text(on_sheet: str, in_source: str) -> bool:
    """Allows for what a spreadsheet may change: spacing, quotes, a cell that is too long or has no words."""
    has_words = re.search(r"[^\W\d_]{2}.*[^\W\d_]{3}|[^\W\d_]{4}", in_source[:2000], re.DOTALL)
    ours, theirs = _words(on_sheet), _words(in_source)
    return not has_words or (theirs.startswith(ours) if on_sheet.endswith(CUT) else ours == theirs)


def _words(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())[:1000]


def _label_column(table: Table) -> str | None:
    """Returns the first of the well-known columns that has anything in it, or else the first empty one."""
    ranks = [LABEL[0], (*LABEL[1], "answer"), ("correct", "is_correct")]
    ranks = [EXPORTED, *ranks] if has_verdicts(table) else [*ranks, EXPORTED]
    columns = [key for key in map(table.column, ranks) if key]
    filled = [key for key in columns if any(table.texts(key))]
    return next(iter(filled or columns), None)
