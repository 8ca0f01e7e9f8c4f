"""The settings of a run, from a YAML file, flags or Python arguments."""

import json
import os
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from llmcal.errors import LlmcalError, first_few
from llmcal.questions.options import TaskOptions
from llmcal.record.files import PathLike
from llmcal.tabular.yaml_files import AnyCase, CommaList, as_list, read_settings, validated

SamplingTemperature = Annotated[
    float, BeforeValidator(lambda value: 0 if value == "greedy" else value), Field(ge=0, le=100)
]


class ModelOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    revision: str | None = None
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], AnyCase] | None = None
    device: Annotated[str, AnyCase] | None = None
    max_length: PositiveInt | None = None
    share_prefixes: bool = True
    trust_remote_code: bool = False
    base_url: str | None = None
    api: Annotated[Literal["openai", "systemone"], AnyCase] | None = None
    api_key_env: str | None = None
    extra_body: dict[str, Any] | None = None
    concurrency: Annotated[int, Field(ge=1, le=256)] = 8
    timeout: PositiveFloat = 60
    retries: Annotated[int, Field(ge=0, le=100)] = 4
    top_logprobs: PositiveInt = 20

    @property
    def model_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(ModelOptions.model_fields))

    @field_validator("extra_body", mode="before")
    @classmethod
    def _from_json(cls, body: Any) -> Any:
        try:
            return json.loads(body) if isinstance(body, str) else body
        except ValueError as error:
            raise ValueError(f'must be a JSON object, such as {{"seed": 1}} ({error})') from error


class RunConfig(TaskOptions, ModelOptions):
    model: str | None = None
    task: CommaList = []
    out: str | None = None
    overwrite: bool = False
    stop_within: Annotated[float, Field(gt=0, lt=1)] | None = None
    store_grid: bool | None = None  # by default for letter style, where it is nearly free
    sampling_temperatures: Annotated[list[SamplingTemperature], BeforeValidator(as_list)] = []


def run_config(config: PathLike | None, arguments: Mapping[str, Any]) -> RunConfig:
    """Arguments win over the file, and the file over the environment."""
    settings: dict[str, Any] = {"data_dir": os.environ.get("LLMCAL_DATA_DIR") or None}
    if config is not None:
        path = config_path(config)
        validated(RunConfig, stored := read_settings(path), path)
        settings |= stored
    settings |= {
        key: os.fspath(v) if isinstance(v, Path) else v for key, v in arguments.items() if v is not None
    }
    for key in ("data_dir", "out", "model"):
        if isinstance(settings.get(key), str):
            settings[key] = os.path.expanduser(settings[key])
    return validated(RunConfig, settings)


def config_path(config: PathLike) -> Path:
    shipped = {path.stem: path for path in sorted(Path(str(files("llmcal.configs"))).glob("*.yaml"))}
    if Path(config).is_file():
        return Path(config)
    if str(config) not in shipped:
        raise LlmcalError(
            f"{config}: no such file. The configs that come with llmcal are {first_few(shipped, 20)}"
        )
    return shipped[str(config)]
