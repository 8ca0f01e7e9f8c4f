"""Users' Jinja templates, run in a sandbox."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Self

from jinja2 import StrictUndefined, Template, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llmcal.errors import LlmcalError, first_line

SANDBOX = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    finalize=lambda value: "" if value is None else value,  # a null is nothing, not "None"
)


class Listed(str):
    """The options in a template: `{{ options }}` lists them all, and `{{ options[0] }}` is the first."""

    options: Sequence[str]

    @classmethod
    def of(cls, options: Sequence[str], text: str) -> Self:
        listed = cls(text)
        listed.options = options
        return listed

    def __getitem__(self, index: Any) -> Any:
        return self.options[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self.options)

    def __len__(self) -> int:
        return len(self.options)


@cache
def compiled(source: str) -> Template:
    return SANDBOX.from_string(source)


@cache
def variables(source: str) -> frozenset[str]:
    return frozenset(meta.find_undeclared_variables(SANDBOX.parse(source)))


def render(source: str, values: Mapping[str, Any]) -> str:
    try:
        return compiled(source).render(values)
    except Exception as error:  # a user's template can raise anything
        raise LlmcalError(f"the template {source!r} fails: {first_line(error)}") from error
