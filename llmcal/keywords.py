"""The settings as Python's keywords: they are checked, documented, and named in messages.

This is apart from settings.py because it imports pydantic, which `--help` and the adapters do without.
"""

import inspect
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import cache, partial, wraps
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, cast, get_args, get_origin, get_type_hints

from annotated_types import Interval
from pydantic import TypeAdapter, ValidationError

from llmcal.errors import LlmcalError, flag, require_choice, suggestion, wording
from llmcal.settings import GROUPS, NAMES, Flag, Setting, changed, declared, without_effect

Settings = TypeVar("Settings")
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
# Functions take these beside their settings.
ARGUMENTS = ("model", "tokenizer", "out", "config", "calibrator", "fallback", "figures", "n")
KEYWORDS = dict.fromkeys(ARGUMENTS, Setting(Annotated[str, Flag("")]))
KEYWORDS |= {name: setting for group in GROUPS for name, setting in declared(group).items()}

QUOTED = r"""(?<!\w)'.*?'(?!\w)|".*?"|`.*?`"""
COMMAND = r"\bllmcal (?:score|preview|report|label|fit|predict|serve|check|compare|sweep) .*"
FLAG = r"(?<![^\s(])--(?P<name>[a-z][a-z-]*)(?![\w/=-]|\.\w)"  # a whole word, and no part of a path
WORD = r"""".*?"|[^\s'`(-]\S*?(?=[.,;:)]*(?:\s|$))"""  # up to the punctuation that follows it


def public(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a function or method part of the Python API. Its errors and warnings then name keywords.

    If it takes `**settings: Unpack[Group]`, each setting joins its signature and the Parameters section of
    its docstring, and it receives them all, checked and with their defaults. A function with a `config`
    receives only those that were given: it checks them after laying them over the config's.
    """
    signature = inspect.signature(function)
    *named, last = signature.parameters.values()
    group = get_args(last.annotation)[0] if last.kind is last.VAR_KEYWORD else None

    @wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with wording(partial(as_keywords, given=[*arguments, *keywords.values()])):
            if group and "config" not in signature.parameters:
                own = {one.name for one in named}
                keywords.update(
                    settled(group, {name: keywords[name] for name in keywords if name not in own})
                )
            return function(*arguments, **keywords)

    if group:
        types = get_type_hints(group)
        added = [
            inspect.Parameter(name, last.KEYWORD_ONLY, default=setting.default, annotation=types[name])
            for name, setting in declared(group).items()
        ]
        call.__dict__["__signature__"] = signature.replace(parameters=named + added)
        call.__doc__ = _with_parameters(inspect.getdoc(function) or "", added, declared(group))
    return call


def _with_parameters(docstring: str, added: list[inspect.Parameter], settings: dict[str, Setting]) -> str:
    """Describe the settings at the end of the Parameters section of a numpydoc docstring."""
    entries = ""
    for one in added:
        about = as_keywords(settings[one.name].flag.help)
        entries += f"\n{one.name} : {inspect.formatannotation(one.annotation)}, default {one.default!r}\n"
        entries += textwrap.indent(textwrap.fill(f"{about[0].upper()}{about[1:]}.", 100), "    ")
    section = r"^Parameters\n-+\n.*?(?=\n\n\w[\w ]*\n-+\n|\Z)"
    return re.sub(section, lambda found: found[0] + entries, docstring, count=1, flags=re.M | re.S)


def as_keywords(message: str, given: Iterable[Any] = ()) -> str:
    """Reword a message for Python: `--method platt` becomes `method="platt"`, and `--delta` `delta=`.

    Quoted text, whole commands, and the paths and texts that were `given` to the call stay as they are.
    """
    items = [item for one in given for item in (one if isinstance(one, list | tuple) else [one])]
    texts = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    theirs = "".join(f"{re.escape(text)}|" for text in texts if "--" in text)
    pattern = f"{theirs}{QUOTED}|{COMMAND}|{FLAG}(?: (?P<next>{theirs}{WORD}))?"
    return re.sub(pattern, _as_keyword, message)


def _as_keyword(found: re.Match[str]) -> str:
    """One flag as a keyword. The next word is either its value, or more of the sentence."""
    name, word = (found["name"] or "").replace("-", "_"), found["next"] or ""
    keyword = name if name in KEYWORDS else name.removeprefix("no_")
    if keyword not in KEYWORDS:
        return found[0]
    setting, after = KEYWORDS[keyword], found.string[found.end() :]
    ends_clause = re.match(r"[.,;)]| --|$", after) and word not in ("and", "or", "with")
    is_a_name = setting.flag.metavar in ("NAME", NAMES) and ends_clause
    is_prose = re.fullmatch("[a-z'-]*", word) and word not in _parts(setting.hint) and not is_a_name
    if setting.kind is bool:
        value, rest = str(keyword == name), word
    elif is_prose or not word:
        value, rest = "", word
    elif setting.kind in (int, float) or word.startswith('"'):
        value, rest = word, ""
    else:
        value, rest = " or ".join(f'"{one}"' for one in word.split("|")), ""
    comma = "," if not rest and after.startswith(" --") else ""
    return f"{keyword}={value}{comma} {rest}".rstrip()


def settled(group: type[Settings], given: Mapping[str, Any]) -> Settings:
    """Every setting of a group. None stands for a default. One that can have no effect gets a warning."""
    known, values = declared(cast(Any, group)), checked(group, given)
    switched_on = changed(values, group)
    for name in values:
        needs, not_with = known[name].flag.needs, known[name].flag.not_with
        if needs and switched_on.keys().isdisjoint(needs):
            without_effect([name], f"without {' or '.join(flag(one) for one in needs if one in known)}")
        elif not_with in switched_on:
            without_effect([name], f"with {flag(str(not_with))}")
    return cast(Settings, {name: copy(setting.default) for name, setting in known.items()} | values)


def checked(group: Any, given: Mapping[str, Any], config: object = None) -> dict[str, Any]:
    """The given settings in their declared types. One error names every fault, and the `config` if any."""
    known, values, faults = declared(group), {}, []
    for name, value in given.items():
        if name not in known:
            faults.append(f"unknown key {name}{suggestion(name, {*known, *ARGUMENTS} - {name})}")
        elif value is not None:
            # A switch has no value on the command line, so only a keyword or a config can give it a bad one.
            shown = name if config or known[name].kind is bool else flag(name)
            try:
                values[name] = _typed(shown, known[name], value)
            except LlmcalError as error:
                faults.append(str(error))
    if faults:
        raise LlmcalError((f"{config}: " if config else "") + "; ".join(faults[:10]))
    return values


def as_list(value: Any) -> list[Any]:
    """A list as it is, or text with commas between its items."""
    if isinstance(value, str):
        value = value.split(",")
    items = value if isinstance(value, list | tuple) else [value]
    texts = [
        str(item).strip() if isinstance(item, str | int | float | os.PathLike) else item for item in items
    ]
    return [text for text in texts if not isinstance(text, str) or text]


def _typed(name: str, setting: Setting, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if setting.flag.read:
        value = setting.flag.read(value)
    if get_origin(setting.kind) is list:
        value = [_choice(name, get_args(setting.kind)[0], item) for item in as_list(value)]
    try:
        return _adapter(setting.hint).validate_python(_choice(name, setting.kind, value))
    except ValidationError as error:
        cause = _range(setting.hint) or error.errors()[0]["msg"].replace("Input should", "must")
        raise LlmcalError(f"{name} {cause}, not {value!r:.42}") from error


def _range(hint: Any) -> str | None:
    """What a value must be, in words, if its type has two bounds."""
    bounds = next((part for part in _parts(hint) if isinstance(part, Interval)), None)
    if bounds is None:
        return None
    if bounds.ge is None:
        return f"must lie between {bounds.gt} and {bounds.lt or bounds.le}"
    return f"must be from {bounds.ge} to {bounds.lt or bounds.le}"


def _parts(hint: Any) -> Iterator[Any]:
    """All that a type hint is made of, such as its bounds and its literal values."""
    for part in get_args(hint):
        yield part
        yield from _parts(part)


def _choice(name: str, kind: Any, value: Any) -> Any:
    """One of a few words may be typed in any letter case."""
    if get_origin(kind) is not Literal:
        return value
    require_choice(name, word := str(value).strip().lower(), get_args(kind))
    return word


@cache
def _adapter(hint: Any) -> TypeAdapter:
    return TypeAdapter(hint)
