"""The pages' templates, in which users' text stays text."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render(name: str, **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader("llmcal.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(name).render(values)


def read_asset(name: str) -> str:
    return (files("llmcal.report") / "templates" / name).read_text(encoding="utf-8")
