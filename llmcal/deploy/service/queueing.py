"""Questions that arrive together share a forward pass."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from llmcal.adapters.opening import traits_of
from llmcal.deploy.new_questions import Asked
from llmcal.deploy.predictor import Predictor
from llmcal.errors import LlmcalError
from llmcal.record.answers import Answers

MOST_AT_ONCE = 64  # questions in one pass, unless a single request has more
GATHERING = 0.004  # seconds for which, after a busy pass, its clients' next requests are waited for


class Overloaded(Exception):
    pass


@dataclass(frozen=True)
class _Job:
    predictor: Predictor
    asked: Sequence[Asked]
    answers: "Future[Answers]" = field(default_factory=Future)


class Batcher:
    """One thread runs the model. It takes all that has queued up while it was busy."""

    def __init__(self, most_waiting: int, on_pass: Callable[[int], None]) -> None:
        self.most_waiting, self.waiting, self._on_pass = most_waiting, 0, on_pass
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._lock = threading.Lock()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, requests: Sequence[tuple[Predictor, Sequence[Asked]]]) -> "list[Future[Answers]]":
        """All of them, or none."""
        size = sum(len(asked) for _, asked in requests)
        with self._lock:
            if self.waiting and self.waiting + size > self.most_waiting:
                raise Overloaded
            self.waiting += size
        jobs = [_Job(predictor, asked) for predictor, asked in requests]
        for job in jobs:
            self._jobs.put(job)
        return [job.answers for job in jobs]

    def _work(self) -> None:
        was_busy = False
        while True:
            jobs = self._next_jobs(GATHERING if was_busy else 0)
            by_predictor = defaultdict(list)
            for job in jobs:
                if job.answers.set_running_or_notify_cancel():
                    by_predictor[job.predictor].append(job)
            for predictor, theirs in by_predictor.items():
                self._answer(predictor, theirs)
            with self._lock:
                self.waiting -= sum(len(job.asked) for job in jobs)
                was_busy = len(jobs) > 1 or self.waiting > 0

    def _next_jobs(self, patience: float) -> list[_Job]:
        jobs = [self._jobs.get()]
        while sum(len(job.asked) for job in jobs) < MOST_AT_ONCE:
            try:
                jobs.append(self._jobs.get(timeout=patience))
            except queue.Empty:
                break
        return jobs

    def _answer(self, predictor: Predictor, jobs: list[_Job]) -> None:
        asked = [one for job in jobs for one in job.asked]
        try:
            answers = predictor.answer(asked)
        except Exception as error:  # it goes to the request's own thread, and this one lives on
            # A server that is down fails them all alike. A local fault may be one request's alone.
            if len(jobs) > 1 and not (
                isinstance(error, LlmcalError) and traits_of(predictor.adapter).is_remote
            ):
                for job in jobs:
                    self._answer(predictor, [job])
                return
            for job in jobs:
                job.answers.set_exception(error)
            return
        self._on_pass(len(asked))
        for job in jobs:
            job.answers.set_result(answers.take(np.arange(len(job.asked))))
            answers = answers.take(np.arange(len(job.asked), len(answers)))
