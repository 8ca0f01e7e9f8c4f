"""A page's `sh` and `python` blocks run in order, on a tiny model. Its `console` blocks are only parsed."""

import re
import shlex
from pathlib import Path

import pytest

import llmcal
from llmcal.cli.arguments import parser
from tests.helpers import RANDOM_MODEL, ROOT, SMOL

pytestmark = RANDOM_MODEL

MODELS = re.compile(f"{SMOL}|google/flan-t5-base")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [
        words[words.index("llmcal") + 1 :] for words in lines if "llmcal" in words[:1] or "launch" in words
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_the_links_lead_somewhere(page, cli, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", MODELS.sub(tiny_folder, text), re.M | re.S)
    for language, file, block in blocks:
        if file:
            Path(file).write_text(block, encoding="utf-8")
        elif language == "python":
            exec(block, {})
        elif language == "sh":
            for arguments in commands(block):
                cli(*arguments)
        elif language == "console":
            for arguments in commands(block):
                parser().parse_args(arguments)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        assert (target := page.parent / (path or page.name)).exists(), path
        assert (
            not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text(encoding="utf-8").lower()
        ), anchor


def test_the_public_names_are_the_documented_ones():
    manual = (ROOT / "docs/formats.md").read_text(encoding="utf-8").partition("| name | use |")[2]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", manual, re.M))
    assert sorted(re.findall(r"(?:^|\s)`(\w+)", first_cells)) == sorted(llmcal.__all__)
    assert all(callable(getattr(llmcal, name)) for name in llmcal.__all__)
