"""Replies on disk as they come, so that none that was slow or paid for is asked for twice."""

import base64
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.adapters.contract import Adapter, Failed, Scored, Writer, Writing, Written
from llmcal.adapters.opening import traits_of
from llmcal.errors import LlmcalError
from llmcal.record.files import digest
from llmcal.record.provenance import Provenance
from llmcal.record.request import Request

FORMAT_VERSION = 1


class Journal:
    """One JSON line a reply, under a digest of the model and of what it was asked."""

    def __init__(self, path: Path, keeps_local_scores: bool = False) -> None:
        self.path, self.keeps_local_scores = path, keeps_local_scores
        self._earlier: dict[str, dict[str, Any]] = {}
        if path.exists():
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError, KeyError, TypeError):  # a kill can cut a line short
                        entry = json.loads(line)
                        self._earlier[entry["key"]] = entry["reply"]

    def around(self, adapter: Adapter) -> Adapter:
        return _JournaledWriter(adapter, self) if isinstance(adapter, Writer) else _Journaled(adapter, self)

    def replay(
        self, keys: list[str], ask: Callable[[list[int]], Iterator[tuple[int, Any]]], kind: type
    ) -> Iterator[tuple[int, Any]]:
        """The replies that it has, then those that `ask` gives for the places that it lacks."""
        missing = [place for place, key in enumerate(keys) if key not in self._earlier]
        for place, key in enumerate(keys):
            if key in self._earlier:
                yield place, kind(**{name: _unpacked(value) for name, value in self._earlier[key].items()})
        for at, reply in ask(missing) if missing else ():
            if not isinstance(reply, Failed):
                self._append(keys[missing[at]], {name: _packed(value) for name, value in vars(reply).items()})
            yield missing[at], reply

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _append(self, key: str, reply: dict[str, Any]) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                # The line break comes first, so that a line that was cut short spoils no other.
                file.write("\n" + json.dumps({"key": key, "reply": reply}))
        except OSError as error:
            raise LlmcalError(f"cannot write {self.path}: {error.strerror}") from error


class _Journaled:
    def __init__(self, adapter: Any, journal: Journal) -> None:
        self.adapter, self.journal, self.chunk_size = adapter, journal, adapter.chunk_size
        run = adapter.provenance()
        self._model = [FORMAT_VERSION, run.model, run.revision, run.weights, run.dtype, run.settings]
        self._keeps_scores = journal.keeps_local_scores or traits_of(adapter).is_remote or run.is_served

    def provenance(self) -> Provenance:
        return self.adapter.provenance()

    def score(
        self, requests: Sequence[Request], sampling_temperatures: Sequence[float] = ()
    ) -> Iterator[tuple[int, Scored | Failed]]:
        if not self._keeps_scores:
            return self.adapter.score(requests, sampling_temperatures)
        keys = [digest([self._model, asdict(request), list(sampling_temperatures)]) for request in requests]

        def ask(places: list[int]) -> Iterator[tuple[int, Any]]:
            return self.adapter.score([requests[place] for place in places], sampling_temperatures)

        return self.journal.replay(keys, ask, Scored)


class _JournaledWriter(_Journaled):
    def write(self, writings: Sequence[Writing]) -> Iterator[tuple[int, Written | Failed]]:
        keys = [digest([self._model, asdict(writing)]) for writing in writings]
        return self.journal.replay(
            keys, lambda places: self.adapter.write([writings[p] for p in places]), Written
        )


def _packed(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value.item() if isinstance(value, np.generic) else value
    return {
        "dtype": value.dtype.str,
        "shape": value.shape,
        "data": base64.b64encode(value.tobytes()).decode(),
    }


def _unpacked(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return np.frombuffer(base64.b64decode(value["data"]), value["dtype"]).reshape(value["shape"])
