"""The contract between a model and the rest of llmcal. Any object that keeps it can be scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from llmcal.errors import LlmcalError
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
    hidden_state: np.ndarray | None = None  # (d,) if the request asked for it


@dataclass(frozen=True)
class Failed:
    """This request cannot be answered, so it is set aside. Other requests may still be answered."""

    reason: str  # never quotes a server, so anyone may be shown it
    server_reply: str | None = None


class ServerError(LlmcalError):
    """A server gave no usable reply. The message may quote it, and its URL."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Unavailable(ServerError):
    """A time-out, a rate limit or an outage outlasted the retries."""


class AccountError(ServerError):
    """The key is wrong, or the account's limit, credit or quota is spent."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What kind of model an adapter stands for."""

    is_remote: bool = False  # replies are slow or paid for, so they are counted first and stored as they come
    letters_only: bool = False  # it cannot score an option's text, so letter style is the default
    gives_grid: bool = True  # it may be asked for scores under other sampling temperatures
    is_encoder: bool = False  # it embeds the bare text, and scores fixed labels by their similarity to it
    url: str | None = None  # of a server that llmcal's own adapters ask
    concurrency: int = 1  # how many threads may ask a remote model at once


@runtime_checkable
class Adapter(Protocol):
    """A model that scores options. It may declare `traits`; the default is that of a local model."""

    chunk_size: int  # how many questions to hand over at once; also the most that a kill can lose

    def provenance(self) -> Provenance:
        """Identify the model. `settings` cover whatever else would change its scores."""

    def score(
        self, requests: Sequence[Request], sampling_temperatures: Sequence[float] = ()
    ) -> Iterator[tuple[int, Scored | Failed]]:
        """Yield (index of the request, its scores) once for each request, in any order."""


@dataclass(frozen=True)
class Writing:
    """Have the model write one reply. If the request has options, it is to choose one of them."""

    request: Request
    max_tokens: int
    stops: tuple[str, ...] = ()
    sampling_temperature: float = 0.0  # 0 is greedy
    seed: int = 0
    top_k: int | None = None
    top_p: float | None = None
    is_thought: bool = False  # the model writes its reasoning, and stops where it would answer
    wants_logprob: bool = False


@dataclass(frozen=True)
class Written:
    text: str
    cut: bool = False  # it ran into max_tokens
    logprob: float | None = None  # of the text's tokens together
    choice: int | None = None  # the option whose tokens it starts with, or -1; None if only text is known
    truncated: bool = False  # the prompt was cut to fit
    shots_dropped: int = 0


@runtime_checkable
class Writer(Adapter, Protocol):
    """An adapter that can also generate, as thinking, votes, stated confidence and open questions need."""

    def write(self, writings: Sequence[Writing]) -> Iterator[tuple[int, Written | Failed]]:
        """Yield (index of the writing, its text) once for each, in any order."""


@runtime_checkable
class Templated(Protocol):
    """An adapter that applies a chat template itself."""

    def answer_place(self, request: Request) -> str | None:
        """Say how the prompt before the answer differs from the template's own generation prompt."""


@runtime_checkable
class Embedder(Adapter, Protocol):
    """An adapter whose hidden states do not depend on the options, and are enough to score any."""

    def similarities(self, state: np.ndarray, request: Request) -> np.ndarray:
        """Return the scores (K,) of a request's options, given the hidden state of its text."""


def before_stop(text: str, stops: Sequence[str], *, after_space: bool = False) -> str:
    """Cut a text at its first stop. With `after_space`, one in its opening whitespace does not count."""
    start = len(text) - len(text.lstrip()) if after_space else 0
    ends = [text.find(stop, start) for stop in stops if stop in text[start:]]
    return text[: min(ends, default=len(text))]


def logprob_before_stop(
    tokens: Sequence[tuple[str, float]], stops: Sequence[str], *, after_space: bool = False
) -> float:
    """Sum the log-probabilities of the (text, log-probability) tokens that start before the first stop."""
    end = len(before_stop("".join(text for text, _ in tokens), stops, after_space=after_space))
    total, place = 0.0, 0
    for text, logprob in tokens:
        if place < end:
            total += logprob
        place += len(text)
    return total
