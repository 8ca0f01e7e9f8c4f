"""A table of `id` and `label` that gives the right answers for rows kept elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmcal.errors import LlmcalError, first_few, warn
from llmcal.importers.columns import ID, LABEL
from llmcal.record.files import PathLike
from llmcal.tabular.reading import read_table
from llmcal.tabular.table import Table

KEY_LABEL = (LABEL[0], (*LABEL[1], "answer"), ("correct", "is_correct"))


@dataclass(frozen=True)
class AnswerKey:
    table: Table
    column: str
    rows: list[int | None]  # for each question, its place in the table

    @property
    def texts(self) -> list[str]:
        """For each question. Empty where the key has none."""
        written = self.table.texts(self.column)
        return ["" if row is None else written[row] for row in self.rows]

    @property
    def says_correct(self) -> bool:
        """It marks each answer right or wrong, and does not give the right one."""
        return self.column in KEY_LABEL[-1]


def read_key(path: PathLike, ids: Sequence[object], tasks: Sequence[str], whole: bool = True) -> AnswerKey:
    """With `whole`, every question must be in it."""
    table = read_table(
        path, lambda keys: any(name in keys for rank in ID for name in rank), "the columns id and label"
    )
    id_column, column = table.find(None, ID, ""), table.find(None, KEY_LABEL, "")
    if not id_column or not column:
        raise LlmcalError(f"{path} needs the columns id and label; it has {table.listing}")
    task_column = table.column(["task"])
    groups = table.texts(task_column) if task_column else [""] * len(table)
    wanted = [(task if task_column else "", str(name)) for task, name in zip(tasks, ids, strict=True)]
    owners: dict[tuple[str, str], str] = {}
    if any(owners.setdefault(key, task) != task for key, task in zip(wanted, tasks, strict=True)):
        raise LlmcalError(f"several tasks use the same ids, so {path} needs a task column too")
    places: dict[tuple[str, str], int] = {}
    labels = table.texts(column)
    for place, key in enumerate(zip(groups, table.texts(id_column), strict=True)):
        if labels[places.setdefault(key, place)] != labels[place]:
            table.problems.append((table.numbers[place], f"the id {key[1]} has two different labels"))
    table.refuse_problems()
    rows = [places.get(key) for key in wanted]
    lacking = [name for (_, name), row in zip(wanted, rows, strict=True) if row is None]
    if lacking and (whole or len(lacking) == len(rows)):
        raise LlmcalError(f"{path} has no label for the ids {first_few(lacking)}")
    if strays := [name for task, name in places if (task, name) not in owners]:
        warn(f"{path}: {len(strays):,} of its ids match no question, such as {first_few(strays, 3)}")
    return AnswerKey(table, column, rows)
