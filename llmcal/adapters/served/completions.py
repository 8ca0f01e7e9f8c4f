"""Models behind an OpenAI-compatible server, scored by letter from the top log-probabilities."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import openai

from llmcal.adapters.contract import Scored
from llmcal.errors import LlmcalError, warn
from llmcal.record.files import digest
from llmcal.record.prompts import Request
from llmcal.record.provenance import Provenance

LEAST_LEFT_OVER = 1e-12  # rounding can make the listed probabilities sum to 1
ABSENT = -9999  # OpenAI's mark for a token outside the top k
# Beyond OpenAI's own parameters. Other servers default to filters, or take them from the model's files.
FILTERS_OFF = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}
PROBE = "Pick a letter at random.\nA. one\nB. two\nC. three\nAnswer:"
PROBE_TEMPERATURE = 2.0
TOO_LONG = ("context length", "context size", "context window", "context_length", "too long")


class _Refused(LlmcalError):
    """The server turned the request itself down, so sending it again would not help."""


class ServedAdapter:
    def __init__(
        self,
        model: str,
        *,
        chat: bool,
        base_url: str,
        api_key_env: str,
        concurrency: int,
        timeout: float,
        retries: int,
        top_logprobs: int,
    ) -> None:
        self.model, self.concurrency, self.top_logprobs = model, concurrency, top_logprobs
        self.chunk_size = 4 * concurrency
        self.url = _checked_url(base_url)
        self._key = os.environ.get(api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise LlmcalError(f"${api_key_env} holds characters that no API key has")
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            timeout=timeout,
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),  # the key goes to this URL only
        )
        self._extras: dict[str, Any] = FILTERS_OFF
        self._includes_temperature = self._probe(Request((PROBE,), (), chat=chat))

    def provenance(self) -> Provenance:
        details = {
            "setup": digest([self.url, self.top_logprobs]),
            "base_url": self.url,
            "top_logprobs": self.top_logprobs,
            "logprobs_include_sampling_temperature": self._includes_temperature,
        }
        return Provenance(self.model, raw=True, details=details)

    def score(
        self, requests: Sequence[Request], sampling_temperatures: Sequence[float] = ()
    ) -> Iterator[tuple[int, Scored]]:
        pool = ThreadPoolExecutor(self.concurrency)
        failure = None
        try:
            futures = {pool.submit(self._score_one, request): i for i, request in enumerate(requests)}
            for future in as_completed(futures):
                if future.cancelled():
                    continue
                if error := future.exception():
                    failure = failure or error
                    for waiting in futures:  # replies that are under way are still worth having
                        waiting.cancel()
                else:
                    yield futures[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise failure

    def _score_one(self, request: Request) -> Scored:
        for shots in range(len(request.shots), -1, -1):
            try:
                top = self._top(request, shots, 1.0)
                break
            except _Refused as error:
                if not shots or not any(sign in str(error).lower() for sign in TOO_LONG):
                    raise LlmcalError(f"{error} (for the question {request.contexts[0][:60]!r})") from None
        # Some servers strip each token's leading space. Where they keep it, " A" and "A" differ.
        spaced = any(token[:1] == " " for token in top)
        found = [top.get(letter if spaced else letter.strip()) for letter in request.continuations]
        left_over = max(1 - np.exp(list(top.values())).sum(), LEAST_LEFT_OVER)
        # A missing option is no likelier than the last one listed, nor than all that is left.
        bound = min(*top.values(), np.log(left_over))
        return Scored(
            np.array([bound if value is None else value for value in found]),
            bounded=np.array([value is None for value in found]),
            shots_dropped=len(request.shots) - shots,
        )

    def _probe(self, request: Request) -> bool | None:
        """Whether the log-probabilities include the sampling temperature; None if that cannot be told."""
        try:
            plain = self._top(request, 0, 1.0)
        except _Refused:
            self._extras = {}  # OpenAI refuses parameters that it does not know, and has no such filters
            plain = self._top(request, 0, 1.0)
        try:
            heated = self._top(request, 0, PROBE_TEMPERATURE)
        except _Refused:
            heated = {}
        gaps = np.array([(plain[token], heated[token]) for token in plain if token in heated]).reshape(-1, 2)
        ratio = gaps[:, 1].std() / gaps[:, 0].std() if len(gaps) > 1 and gaps[:, 0].std() > 0.05 else np.nan
        if abs(ratio * PROBE_TEMPERATURE - 1) < 0.2:
            warn(
                "this server's log-probabilities include the sampling temperature. Scores are taken at 1; "
                "for log-probabilities taken at another, pass --sampling-temperature to `predict`"
            )
            return True
        if abs(ratio - 1) < 0.2:
            warn("this server's log-probabilities do not include the sampling temperature: T holds at any")
            return False
        warn("cannot tell whether this server's log-probabilities include the sampling temperature: ask at 1")
        return None

    def _top(self, request: Request, shots: int, temperature: float) -> dict[str, float]:
        body = {
            "model": self.model,
            "max_tokens": 1,
            "temperature": temperature,
            "top_p": 1.0,
            **self._extras,
        }
        if request.chat:
            body |= {"messages": request.messages(request.contexts[0], shots)}
            body |= {"logprobs": True, "top_logprobs": self.top_logprobs}
            body |= {"chat_template_kwargs": request.chat_args} if request.chat_args else {}
        else:
            body |= {"prompt": request.text(request.contexts[0], shots), "logprobs": self.top_logprobs}
        try:
            # Untyped, because servers differ from OpenAI in the shape of their log-probabilities.
            reply = self._client.post("/chat" * request.chat + "/completions", body=body, cast_to=object)
            return _parse(reply["choices"][0]["logprobs"])
        except openai.OpenAIError as error:
            raise self._explained(error) from None  # the cause may quote the key
        except (LookupError, TypeError, ValueError, AttributeError):
            advice = "" if request.chat else ". Some servers give them only with --chat"
            raise LlmcalError(f"{self.url} replied without top log-probabilities{advice}") from None

    def _explained(self, error: Exception) -> LlmcalError:
        resume = "The same command goes on from the scores that are stored"
        if isinstance(error, openai.APITimeoutError):
            return LlmcalError(f"{self.url} timed out, also on retries: raise --timeout. {resume}")
        if not isinstance(error, openai.APIStatusError):
            return LlmcalError(f"cannot reach {self.url}. {resume}")
        body = error.response.text.replace(self._key, "***") if self._key else error.response.text
        said = f"{self.url} answered {error.status_code}"
        if error.status_code in (401, 403):  # these replies often quote a part of the key
            return LlmcalError(f"{said}: check the key in the variable that --api-key-env names")
        said += f": {' '.join(body.split())[:300]}"
        if error.status_code in (400, 422):
            return _Refused(said)
        if error.status_code == 404:
            return LlmcalError(f"{said}. Check --model, --chat, and that --base-url ends in /v1")
        return LlmcalError(
            f"{said}. {resume}" + (", best with less --concurrency" * (error.status_code == 429))
        )


def _parse(logprobs: dict[str, Any]) -> dict[str, float]:
    """The first token's top list, in the shape of chat completions or of plain ones."""
    if logprobs.get("content"):
        entries = [(entry["token"], entry["logprob"]) for entry in logprobs["content"][0]["top_logprobs"]]
    else:
        entries = list(logprobs["top_logprobs"][0].items())
    top: dict[str, float] = {}
    for token, value in entries:
        if value is not None and ABSENT < value <= 1e-3:
            text = " " + token[1:] if token[:1] in ("Ġ", "▁") else token
            top[text] = max(float(value), top.get(text, ABSENT))
    if not top:
        raise ValueError("the top list is empty")
    return top


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise LlmcalError("--base-url must look like http://HOST:PORT/v1")
    if parts.username or parts.password or parts.query:
        raise LlmcalError(
            "--base-url is stored with the scores, so it may hold no key or query: use --api-key-env"
        )
    return parts.geturl().rstrip("/")
