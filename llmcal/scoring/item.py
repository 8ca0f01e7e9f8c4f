"""One question on its way through a model."""

from dataclasses import dataclass
from typing import Any

from llmcal.questions.task import Question
from llmcal.record.files import digest
from llmcal.record.request import Request


@dataclass
class Item:
    question: Question
    request: Request  # as the file has it
    row: dict[str, Any]  # its features so far
    answer: str = ""  # the model's, as text

    @property
    def is_live(self) -> bool:
        return "set_aside" not in self.row

    def set_aside(self, reason: str) -> None:
        self.row.setdefault("set_aside", reason)

    def note(self, feature: str, value: Any) -> None:
        """Of a flag or a count that several readings give, the row keeps the highest."""
        self.row[feature] = max(self.row.get(feature, value), value)

    def keep_reply(self, text: str, was_read: bool = True) -> None:
        self.row.setdefault("replies", []).append(text)
        if not was_read:
            self.row.setdefault("unparsed", []).append(text)

    def seed(self, run_seed: int, draw: int) -> int:
        """Follows the question, so that it is the same whatever the chunk or the process."""
        return int(digest([run_seed, self.question.key, draw]), 16) % 2**31
