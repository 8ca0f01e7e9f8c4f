"""Tell a model that cannot share prefixes from a fault of our own."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmcal.adapters.hf.passes import is_out_of_memory
from llmcal.errors import LlmcalError, first_line

# Our code that a model calls back into, or that calls the model.
OUR_ATTENTION = Path(__file__).with_name("attention.py")
MODEL_CALLER = Path(__file__).parents[1] / "readout.py"


class Unshareable(Exception):
    """This way of sharing prefixes does not work on this model."""


@contextmanager
def refusing_on_model_errors(model_is_unknown: bool) -> Iterator[None]:
    """Unknown code may trip over a packed or cached input. Only an error from within it is a refusal."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
        files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        in_model = MODEL_CALLER in files[:-1] and OUR_ATTENTION not in files
        if not (model_is_unknown and in_model) or is_out_of_memory(error) or isinstance(error, LlmcalError):
            raise
        raise Unshareable(f"its own code fails on a shared input ({first_line(error)})") from error
