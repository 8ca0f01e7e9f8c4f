from dataclasses import dataclass

import pytest
from hypothesis import settings

from llmcal.cli import main
from tests.adapters.served.mock import running
from tests.helpers import FLAN, ROOT, SMOL, save_tiny

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in ("LLMCAL_DATA_DIR", "LLMCAL_API_KEY", "OPENAI_API_KEY", "TYPESAFE_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def shared():
    if not (folder := ROOT.parent / "shared").is_dir():
        pytest.skip("needs the outside data in ../shared")
    return folder


@pytest.fixture(scope="session")
def smol():
    from llmcal.adapters.hf.loading import open_local

    return open_local(SMOL, device="cpu")


@pytest.fixture(scope="session")
def flan():
    from llmcal.adapters.hf.loading import open_local

    return open_local(FLAN, device="cpu")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            returned = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            returned = stop.code
        result = Result(returned, *capsys.readouterr())
        assert result.status == status, result.err
        assert "slower" not in result.err, "the fast path was given up"
        return result

    return run


@pytest.fixture
def server():
    with running() as mock:
        yield mock
