"""Start the service."""

import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Unpack

from llmcal.adapters.opening import traits_of
from llmcal.calibration.calibrator import Calibrator
from llmcal.calibration.stored import as_calibrator
from llmcal.deploy.answer_files import Log
from llmcal.deploy.predictor import Predictor
from llmcal.errors import LlmcalError, tell
from llmcal.record.files import PathLike
from llmcal.settings.flag import changed
from llmcal.settings.for_results import PredictorSettings, ServeSettings
from llmcal.settings.validation import settled

KEY_VARIABLE = "LLMCAL_API_KEY"


def serve(
    calibrator: PathLike | Sequence[PathLike] | Mapping[str, Calibrator | PathLike],
    model: Any = None,
    *,
    tokenizer: Any = None,
    **settings: Unpack[ServeSettings],
) -> None:
    """Answer questions over HTTP until SIGTERM or Ctrl-C. A calibrator is named after its file's stem.

    `model` and its settings are those of `Predictor`.
    """
    settings = settled(ServeSettings, settings)
    host, log = settings["host"], settings["log"]
    options = changed(settings, PredictorSettings) | {"tokenizer": tokenizer}
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise LlmcalError(
            'the service needs the extra `serve`: in llmcal\'s folder, run pip install ".[serve]"'
        )
    if settings["log_text"] and not log:
        raise LlmcalError("--log-text adds to a log: give --log FILE.jsonl")
    if log and Path(log).suffix.lower() != ".jsonl":
        raise LlmcalError(f"{log}: the log's name must end in .jsonl, for `llmcal check` to read it")
    calibrators = _by_name(calibrator)
    key = os.environ.get(KEY_VARIABLE, "").strip()
    with _bound(host, settings["port"], may_be_public=bool(key or settings["allow_no_key"])) as listener:
        answers = Log(log, settings["log_text"]) if log else None
        predictors = _predictors(calibrators, model, options)

        import uvicorn

        from llmcal.deploy.service.app import Service

        app = Service(predictors, key, answers, settings["max_queue"]).app()
        listener.listen(2048)
        shown = f"[{host}]" if ":" in host else host
        tell(f"Serving {', '.join(predictors)} at http://{shown}:{listener.getsockname()[1]}")
        _run(uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False)), listener)


def _run(server: Any, listener: socket.socket) -> None:
    """uvicorn raises its signal again once it has shut down, which would read as a kill."""
    if threading.current_thread() is not threading.main_thread():
        server.run([listener])
        return
    earlier = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _by_name(given: Any) -> dict[str, Calibrator]:
    if isinstance(given, Mapping):
        return {name: as_calibrator(calibrator) for name, calibrator in given.items()}
    paths = [given] if isinstance(given, str | os.PathLike) else list(given)
    if not paths or len({Path(path).stem for path in paths}) < len(paths):
        raise LlmcalError("a calibrator is named after its file's stem: give at least one, and no name twice")
    return {Path(path).stem: as_calibrator(path) for path in paths}


def _bound(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Before the model loads, so that a port in use is found at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not may_be_public:
            raise LlmcalError(
                f"on {host}, other machines could reach the service. Set {KEY_VARIABLE} to a key that "
                "clients must give, or pass --allow-no-key"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise LlmcalError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener


def _predictors(
    calibrators: dict[str, Calibrator], model: Any, options: dict[str, Any]
) -> dict[str, Predictor]:
    predictors: dict[str, Predictor] = {}
    for name, calibrator in calibrators.items():
        try:
            # A server is probed in the way that it will be asked. A local model is loaded once.
            if predictors and not traits_of(list(predictors.values())[0].adapter).is_remote:
                predictors[name] = list(predictors.values())[0].with_calibrator(calibrator)
            else:
                predictors[name] = Predictor(calibrator, model, **options)
        except LlmcalError as error:
            raise LlmcalError(f"{name}: {error}") from error
    return predictors
