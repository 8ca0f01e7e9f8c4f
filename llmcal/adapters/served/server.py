"""Send requests to one server: its key, retries, several at once, and its refusals in plain words."""

import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai

from llmcal.adapters.contract import AccountError, Failed, ServerError, Unavailable
from llmcal.errors import LlmcalError, printable, warn
from llmcal.record.files import digest
from llmcal.settings import ServerFlags

Item = TypeVar("Item")
Result = TypeVar("Result")
# A key in one of these variables goes only to this host, over HTTPS, unless the user names the variable.
KEY_HOSTS = {"OPENAI_API_KEY": "api.openai.com", "TYPESAFE_API_KEY": "api.typesafe.ai"}
# The SDK adds headers from the environment, whatever the host. Only these go to hosts other than OpenAI's.
NEUTRAL_HEADERS = re.compile(r"(?i)host|accept(-encoding)?|connection|content-(type|length)|user-agent")
RESUME = "The same command goes on from the scores that are stored"
MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError)
UNMASKED = "x-llmcal-error-in-200"
SPENT = re.compile(r"(?i)insufficient[_ ](quota|credit)|credit balance is|key limit|API usage limit")


class Cause(Enum):
    """Why a server refused a question, where that is the question's fault."""

    TOO_LONG = "it is too long for the model"
    FILTERED = "a filter or the model refused it"


# Servers share no error codes for these causes, so their words decide.
SIGNS = {
    Cause.TOO_LONG: r"context[ _](length|size|window)|too long|model length|`inputs` (tokens|must have less)",
    Cause.FILTERED: "filter|flagged|moderation|refusal",
}


class Refused(ServerError):
    """The server turned the request itself down, so sending it again would not help."""

    def __init__(self, message: str, status: int, reply: str, cause: Cause | None) -> None:
        super().__init__(message, status)
        self.reply, self.cause = reply, cause  # `reply` is in the server's own words


class Server:
    def __init__(self, settings: ServerFlags, default_key_env: str) -> None:
        self.url, self.concurrency = _checked_url(str(settings["base_url"])), settings["concurrency"]
        self.root = self.url.removesuffix("/v1")  # where servers keep routes of their own
        self.extra_body = settings["extra_body"] or {}
        self.extras_digest = digest(self.extra_body) if self.extra_body else None  # they may hold a secret
        variable = settings["api_key_env"]
        if not variable and _is_provider(self.url, default_key_env):
            variable = default_key_env
        self._key = _read_key(variable) if variable else ""
        self.key_advice = f"Check the key in ${variable}"
        if not variable:
            self.key_advice = (
                f"No key was sent, because ${default_key_env} goes only to "
                f"https://{KEY_HOSTS[default_key_env]}. Name the variable for this server with --api-key-env"
            )
        elif not self._key:
            warn(f"${variable} is empty, so no key is sent")
        self._worker = threading.local()
        self._slots = threading.Semaphore(self.concurrency)  # for when several threads call `each`
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            timeout=settings["timeout"],
            max_retries=settings["retries"],
            # Without redirects, the key goes to this URL only.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"request": [self._prepare], "response": [_unmask_error]}
            ),
        )

    def post(self, path: str, body: dict[str, Any], *, retry: bool = True) -> Any:
        """The reply is untyped, because servers differ from OpenAI in its shape."""
        client = self._client if retry else self._client.with_options(max_retries=0)
        try:
            with self._slots:
                return client.post(path, body=body, cast_to=object)
        except openai.OpenAIError as error:
            raise self._explained(error) from None  # the cause may quote the key
        except ValueError:
            raise ServerError(f"{self.url} did not reply with JSON. {RESUME}") from None

    def with_extras(self, body: dict[str, Any]) -> dict[str, Any]:
        """Add the user's extra fields. They win, and a null among them takes a field out."""
        return {name: value for name, value in (body | self.extra_body).items() if value is not None}

    def each(
        self, ask: Callable[[Item], Result], items: Sequence[Item], control: Callable[[Item], object]
    ) -> Iterator[tuple[int, Result | Failed]]:
        """Ask about several items at once, and yield each index and result as it comes.

        `control` asks a harmless question in place of an item, to tell whose fault an error is. After a
        fault of the server nothing new starts, but the replies that are under way still arrive.
        """
        waiting = iter(list(enumerate(items)))  # threads can share the iterator of a list
        results = queue.SimpleQueue[tuple[int, Result | Failed] | None]()  # None says that a thread has ended
        errors: list[Exception] = []
        abandoned = threading.Event()

        def run() -> None:
            self._worker.abandoned = abandoned
            try:
                for index, item in waiting:
                    if errors or abandoned.is_set():
                        break
                    results.put((index, _or_failed(partial(ask, item), partial(control, item))))
            except Exception as error:  # it is raised again in the caller's thread
                errors.append(error)
            results.put(None)

        threads = min(self.concurrency, len(items))
        try:
            for _ in range(threads):
                threading.Thread(target=run, daemon=True).start()  # so Ctrl-C need not wait for a slow reply
            for _ in range(threads):
                yield from iter(results.get, None)
        finally:
            abandoned.set()
        if errors:
            raise errors[0]

    def _prepare(self, request: Any) -> None:
        """This runs before each request, the SDK's own retries included."""
        abandoned = getattr(self._worker, "abandoned", None)
        if abandoned and abandoned.is_set():
            raise LlmcalError("the run has ended")
        if not _is_provider(self.url, "OPENAI_API_KEY"):
            for name in [name for name in request.headers if not NEUTRAL_HEADERS.fullmatch(name)]:
                del request.headers[name]
        request.headers["Authorization"] = f"Bearer {self._key or 'none'}"

    def _explained(self, error: Exception) -> ServerError:
        if isinstance(error, openai.APITimeoutError):
            return Unavailable(f"{self.url} timed out, also on retries: raise --timeout. {RESUME}")
        if not isinstance(error, openai.APIStatusError):
            return Unavailable(f"cannot reach {self.url}. {RESUME}")
        status, reply = error.status_code, self.redacted(error.response.text)
        shown = "200, with an error" if UNMASKED in error.response.headers else status
        said = f"{self.url} answered {shown}: {reply}"
        cause = next((cause for cause, signs in SIGNS.items() if re.search(signs, reply.lower())), None)
        # A filter may quote the question, whose words say nothing of the account.
        if status in (401, 402) or (SPENT.search(reply) and not cause):
            return AccountError(f"{said}. {self.key_advice if status == 401 else RESUME}", status)
        if status in (400, 403, 413, 422):
            return Refused(said, status, reply, cause)
        if status == 404:
            return ServerError(f"{said}. Check --model, --chat, and that --base-url ends in /v1", status)
        advice = f"{RESUME}, best with less --concurrency" if status == 429 else RESUME
        return Unavailable(f"{said}. {advice}", status)

    def redacted(self, text: str) -> str:
        """Hide the key in a server's words. Servers quote it whole, or its two ends around some stars."""

        def hidden(word: re.Match[str]) -> str:
            pieces = [piece for piece in re.split(r"[*.…]+", word[0]) if len(piece) >= 4]
            is_masked = len(pieces) > 0 and re.search(r"[*…]|\.\.\.", word[0])
            quotes_key = any(piece in self._key and (is_masked or len(piece) >= 8) for piece in pieces)
            return "***" if quotes_key or word[0].startswith("sk-") else word[0]

        text = text[:5000].replace(self._key, "***") if self._key else text[:5000]
        text = re.sub(r"[\w*.…\-]+", hidden, text)
        return printable(" ".join(text.split()))[:400]


def _or_failed(ask: Callable[[], Result], control: Callable[[], object]) -> Result | Failed:
    """Return what `ask` gives, or why its question is at fault. Any other fault is raised.

    Unless the server names a cause, the question must fail before and after a harmless `control` succeeds.
    """
    for is_first_try in (True, False):
        try:
            return ask()
        except ServerError as error:
            if isinstance(error, AccountError) or error.status == 429:
                raise
            if isinstance(error, Refused) and error.cause:
                return Failed(error.cause.value, error.reply)
            failed = Failed("the server fails on it, and answers other questions", str(error))
        try:
            if is_first_try:
                control()
        except Refused as error:
            raise AccountError(f"{error}. It now refuses every question. {RESUME}") from None
    return failed


def _unmask_error(response: Any) -> None:
    """An error inside a 200 gets its own status, by which the SDK retries it."""
    if b'"error"' in response.read() and response.status_code == 200:
        with suppress(*MISSHAPEN):
            choice = (response.json().get("choices") or [{}])[0]
            error = response.json().get("error") or choice.get("error")
            if error or choice.get("finish_reason") == "error":
                code = str(error.get("code")) if isinstance(error, dict) else ""
                response.status_code = int(code) if re.fullmatch(r"[45]\d\d", code) else 502
                response.headers[UNMASKED] = "true"


def _is_provider(url: str, key_variable: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" and parts.hostname == KEY_HOSTS[key_variable]


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise LlmcalError(f"${variable} holds characters that no API key has")
    return key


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
