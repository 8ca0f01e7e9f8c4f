"""The contract between a model and the rest of llmcal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from llmcal.record.prompts import Request
from llmcal.record.provenance import Provenance


@dataclass(frozen=True)
class Scored:
    """A model's reply to one request with K options."""

    logprobs: np.ndarray  # (K,)
    tempered: np.ndarray | None = None  # (K, G) under each sampling temperature
    bounded: np.ndarray | None = None  # (K,) the value is only an upper bound
    shots_dropped: int = 0
    truncated: bool = False


class Adapter(Protocol):
    chunk_size: int  # how many requests to hand over at once; also the most that a kill can lose

    def provenance(self) -> Provenance:
        """Identify the model. `details["setup"]` covers whatever else would change its scores."""

    def score(
        self, requests: Sequence[Request], sampling_temperatures: Sequence[float] = ()
    ) -> Iterator[tuple[int, Scored]]:
        """Yield (index of the request, its scores) once for each request, in any order."""
