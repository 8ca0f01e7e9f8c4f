"""Labels as people wrote them, and answer keys: tables of `id` and `label` for rows kept elsewhere."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llmcal.errors import LlmcalError, first_few, warn
from llmcal.record.files import PathLike
from llmcal.settings.for_results import KeyFlag
from llmcal.tabular.reading import read_table
from llmcal.tabular.table import Table
from llmcal.tabular.writing import written_texts

# For each role, the names of the first rank, then those that count only where none of the first is there.
ID = ("id",), ("custom_id", "question_id")
LABEL = (
    ("label",),
    ("labels", "true_label", "y_true", "gold", "gold_label", "target", "ground_truth", "actual", "true", "y"),
)
CORRECT = ("correct",), ("is_correct", "correctness")


@dataclass(frozen=True)
class Labels:
    """A column of labels, lined up with the rows that they are for."""

    table: Table
    column: str
    are_marks: bool  # they say right or wrong, and do not give the right answer
    places: Sequence[int | None]  # for each row, where its label stands in the table

    @classmethod
    def beside(cls, table: Table, column: str, are_marks: bool = False) -> "Labels":
        """For the table's own rows."""
        return cls(table, column, are_marks, range(len(table)))

    @cached_property
    def texts(self) -> list[str]:
        """Empty where a row has none."""
        return self.lined_up(written_texts(self.table, self.column), "")

    @property
    def numbers(self) -> list[int]:
        """The line of each label in its file."""
        return self.lined_up(self.table.numbers, 0)

    def lined_up(self, values: Sequence[Any], gap: Any) -> list[Any]:
        return [gap if place is None else values[place] for place in self.places]


class Key:
    def __init__(self, path: PathLike) -> None:
        table = read_table(
            path, lambda keys: not set(keys).isdisjoint(sum(ID, ())), "the columns id and label"
        )
        id_column = table.find(None, ID)
        column = table.find(None, (LABEL[0], (*LABEL[1], "answer"), ("correct", "is_correct")))
        if not id_column or not column:
            raise LlmcalError(f"{path} needs the columns id and label; it has {table.listing}")
        self.path, self.table = table.path, table
        self.labels = Labels.beside(table, column, are_marks=column in sum(CORRECT, ()))
        self.names_tasks = bool(table.column(["task"]))
        tasks = written_texts(table, "task") if self.names_tasks else [""] * len(table)
        texts = self.labels.texts
        self._places: dict[tuple[str, str], int] = {}
        for place, key in enumerate(zip(tasks, written_texts(table, id_column), strict=True)):
            if texts[self._places.setdefault(key, place)] != texts[place]:
                table.problems.append((table.numbers[place], f"the id {key[1]} has two different labels"))
        table.refuse_problems()
        if not any(texts):
            raise LlmcalError(f"{path} holds no label yet: fill in its column {table.names[column]}")

    def places(self, tasks: Iterable[str], ids: Iterable[object]) -> list[int | None]:
        """Where each of these rows stands in the key."""
        pairs = zip(tasks, ids, strict=True)
        return [self._places.get((task if self.names_tasks else "", str(name))) for task, name in pairs]

    def for_rows(self, tasks: Sequence[str], places: Sequence[int | None]) -> Labels:
        """Its labels for the rows at these `places`. An id may repeat within a task, as copies do."""
        owners = defaultdict(set)
        for task, place in zip(tasks, places, strict=True):
            if place is not None:
                owners[place].add(task)
        names = {place: name for (_, name), place in self._places.items()}
        if not owners:
            raise LlmcalError(
                f"{self.path} has no label for these rows: its ids are {first_few(names.values())}"
            )
        if shared := [place for place, found in owners.items() if len(found) > 1]:
            raise LlmcalError(
                f"several tasks use the same ids ({names[shared[0]]} fits a row of each of "
                f"{first_few(sorted(owners[shared[0]]))}), so {self.path} needs a task column too"
            )
        if strays := [name for place, name in names.items() if place not in owners]:
            warn(
                f"{self.path}: {len(strays):,} of its ids match no question to label, such as "
                f"{first_few(strays, 3)}"
            )
        return replace(self.labels, places=places)


def read_keys(settings: KeyFlag) -> list[Key]:
    paths = settings["answer_key"]
    return [Key(path) for path in paths] if isinstance(paths, list) else []
