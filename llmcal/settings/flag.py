"""What is declared of a setting beside its type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from llmcal.errors import flag, warn


@dataclass(frozen=True, eq=False)
class Flag:
    help: str
    metavar: str | None = None
    default: Any = None
    needs: tuple[str, ...] = ()  # it has an effect only beside one of these settings
    not_with: str | None = None  # it has no effect beside this one
    negatable: bool = False  # the command line has --no-NAME too
    read: Callable[[Any], Any] | None = None  # turns what people type into the declared type


class Setting(NamedTuple):
    hint: Any
    flag: Flag

    @property
    def kind(self) -> Any:
        """The type of its value, or the first of several."""
        hint = self.hint
        while get_origin(hint) in (Annotated, Union, UnionType):
            hint = next(one for one in get_args(hint) if one is not NoneType)
        return hint

    @property
    def default(self) -> Any:
        is_switch = self.kind is bool and NoneType not in get_args(get_args(self.hint)[0])
        return bool(self.flag.default) if is_switch else self.flag.default


@cache
def declared(settings: Any) -> dict[str, Setting]:
    """The settings of a TypedDict, by name."""
    return {name: Setting(hint, hint.__metadata__[-1]) for name, hint in settings.__annotations__.items()}


def changed(values: Mapping[str, Any], *groups: Any) -> dict[str, Any]:
    """Those of the groups' settings that differ from their defaults."""
    defaults = {name: setting.default for group in groups for name, setting in declared(group).items()}
    return {name: value for name, value in values.items() if name in defaults and value != defaults[name]}


def without_effect(names: Mapping[str, Any] | list[str], reason: str) -> None:
    """The one notice for settings that were given, and can change nothing."""
    if names:
        warn(f"{', '.join(map(flag, names))} {'has' if len(names) == 1 else 'have'} no effect {reason}")
