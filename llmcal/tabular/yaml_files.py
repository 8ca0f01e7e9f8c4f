"""Read a YAML file of settings."""

from typing import Any

import yaml

from llmcal.errors import LlmcalError, first_line
from llmcal.record.files import PathLike, check_version, read_text
from llmcal.tabular.table import column_key

FORMAT_VERSION = 1
MAX_MEGABYTES = 1
NULLS = ("", "null", "~", None)


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text, so that the labels `no` and `007` stay what they are."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := column_key(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_settings(path: PathLike) -> dict[str, Any]:
    try:
        text = read_text(path, MAX_MEGABYTES)
        content = yaml.load(text, _TextLoader)
        if not isinstance(content, dict):
            raise LlmcalError(f"{path} must hold `key: value` lines")
        for key in content:
            if column_key(key) == "extra_body":  # it is sent as JSON, so its values keep their types
                content[key] = yaml.safe_load(text)[key]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = ". Quote a value that starts with {{" if "unhashable" in str(error.problem) else ""
        raise LlmcalError(f"{path}, line {line}: not valid YAML: {error.problem}{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise LlmcalError(f"{path} is not valid YAML: {first_line(error)}") from error
    settings = {column_key(key): value for key, value in content.items() if value not in NULLS}
    version = settings.pop("format_version", "1")
    check_version(path, int(version) if str(version).isdecimal() else None, FORMAT_VERSION)
    return settings
