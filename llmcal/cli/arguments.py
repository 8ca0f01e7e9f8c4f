"""The commands' flags. A flag that is not given is left out, so that each default stands in one place."""

from argparse import (
    SUPPRESS,
    Action,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    RawDescriptionHelpFormatter,
)
from typing import Any, NoReturn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCE = "a run's folder, a Parquet file of scores, lm-eval logs, or a table of predictions"
NORMALIZE = "chars: divide each option's log-probability by its length first; can change answers"
REPORT_OUT = "where to write the report (default: a run's own folder)"


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(
            allow_abbrev=False,
            argument_default=SUPPRESS,
            formatter_class=RawDescriptionHelpFormatter,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"llmcal: error: {message}. See `{self.prog} --help`\n")


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"llmcal {version('llmcal')}")
        parser.exit()


def parser() -> ArgumentParser:
    root = _Parser(
        prog="llmcal",
        description="Measure and correct how well a language model's confidence matches its accuracy.",
        epilog=f"example:\n  llmcal score --model {MODEL} --task starter --out runs/first",
    )
    root.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_flags, about, example in (
        (
            "score",
            _score,
            "score a model on tasks, fit T and report",
            f" --model {MODEL} --task arc_easy --limit 200 --out runs/smol",
        ),
        ("report", _report, "report on stored scores, or set several runs side by side", " runs/smol"),
        ("fit", _fit, "fit a calibrator to deploy", " runs/smol --max-error 0.1 --out calibrator.json"),
        (
            "predict",
            _predict,
            "apply a calibrator",
            f" --calibrator calibrator.json new.csv --model {MODEL} --out answers.csv",
        ),
        ("compare", _compare, "compare the sampling and the calibration temperature", " runs/smol --sample"),
        ("tasks", lambda _: None, "list the built-in tasks", ""),
    ):
        description = f"{about[0].upper()}{about[1:]}."
        add_flags(
            commands.add_parser(
                name, help=about, description=description, epilog=f"example:\n  llmcal {name}{example}"
            )
        )
    return root


def _score(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--model", metavar="ID_OR_DIR", help="a Hugging Face model, a folder, or a served model's name")
    add(
        "--task",
        metavar="NAME_OR_FILE[,…]",
        action="extend",
        type=lambda text: text.split(","),
        help="see `llmcal tasks`; or a file of questions, or a task's YAML",
    )
    add("--out", metavar="DIR", help="the run's folder; the same command resumes in it")
    add("--config", metavar="FILE", help="these settings as YAML, or a shipped config's name; flags win")
    add("--shots", metavar="K", type=int, help="examples before each question (default 0)")
    add("--limit", metavar="N", type=int, help="take each task's first N questions")
    add("--style", choices=["letter", "cloze"], help="score the options' letters, or their text")
    add("--chat", action=BooleanOptionalAction, help="use the model's chat template")
    add("--chat-args", metavar="KEY=VALUE[,…]", type=_pairs, help="for the template: enable_thinking=false")
    add(
        "--data-dir",
        metavar="DIR",
        help="local copies of the data sets (default: $LLMCAL_DATA_DIR, or the Hub)",
    )
    add("--overwrite", action="store_true", help="replace all scores in the folder")
    add(
        "--store-grid",
        action=BooleanOptionalAction,
        help="store what `compare` needs to be exact (default: in letter style)",
    )
    add("--sampling-temperatures", metavar="TAU[,…]", help="add these to that grid")
    add = _file_flags(command).add_argument
    add("--answer-column", metavar="NAME", help="default: answer or label")
    _answer_format(add)
    add("--labels", metavar="LABEL[,…]", help="the fixed labels of a classification task")
    add("--instruction", metavar="TEXT", help="put before the questions")
    add("--unlabelled", action="store_true", help="score questions that have no answers, for `predict`")
    _model_flags(command)
    _server_flags(command)


def _report(command: ArgumentParser) -> None:
    add = command.add_argument
    add("sources", metavar="SOURCE", nargs="+", help=SOURCE)
    add("--out", metavar="DIR", help=REPORT_OUT)
    add("--bins", metavar="N", type=int, help="for ECE (default 10)")
    add("--binning", choices=["width", "mass"], help="bins of equal width (default) or equal count")
    add("--normalize", choices=["none", "chars"], help=NORMALIZE)
    _answer_format(add)


def _fit(command: ArgumentParser) -> None:
    add = command.add_argument
    add("sources", metavar="SOURCE", nargs="+", help=SOURCE)
    add("--out", metavar="FILE.json", required=True, help="where to write the calibrator")
    add("--method", choices=["temperature", "vector", "platt", "isotonic"], help="default: temperature")
    add("--no-guard", dest="guard", action="store_false", help="plain maximum likelihood")
    add("--per-task", action="store_true", help="a fit for each task, and not one for all")
    add("--normalize", choices=["none", "chars"], help=NORMALIZE)
    _sampling_temperature(add)
    _answer_format(add)
    add = command.add_argument_group("decisions").add_argument
    add("--max-error", metavar="E", type=float, help="abstain so that at most this share of answers is wrong")
    add("--delta", type=float, help="the chance that this guarantee fails (default 0.05)")
    add("--coverage", metavar="C", type=float, help="give answer sets that hold the right option so often")
    add("--cost-wrong", metavar="COST", type=float, help="abstain by cost: that of a wrong answer")
    add("--cost-abstain", metavar="COST", type=float, help="and that of abstaining")


def _predict(command: ArgumentParser) -> None:
    add = command.add_argument
    add("source", metavar="INPUT", help="stored scores, a table of logits, or with --model new questions")
    add("--calibrator", metavar="FILE.json", required=True, help="from `llmcal fit`")
    add("--out", metavar="FILE", required=True, help=".csv, .tsv, .xlsx, .json, .jsonl or .parquet")
    add("--model", metavar="ID_OR_DIR", help="ask this model, with the calibrator's prompt")
    add("--force", action="store_true", help="accept another model or prompt format than the calibrator's")
    _sampling_temperature(add)
    _file_flags(command)
    _model_flags(command)
    _server_flags(command)


def _compare(command: ArgumentParser) -> None:
    add = command.add_argument
    add("source", metavar="SOURCE", help=SOURCE)
    add("--out", metavar="DIR", help=REPORT_OUT)
    add("--votes", metavar="K", type=int, help="samples in a majority vote (default 5)")
    _answer_format(add)
    add = command.add_argument_group("real samples").add_argument
    add("--sample", action="store_true", help="load the model, and check the prediction by sampling")
    add("--samples", metavar="N", type=int, help="for each question and temperature (default 50)")
    add("--limit", metavar="N", type=int, help="questions of each task (default 50)")
    add("--seed", type=int, help="default 0")
    add("--top-k", metavar="K", type=int, help="default: off")
    add("--top-p", metavar="P", type=float, help="default: off")
    add("--model", metavar="ID_OR_DIR", help="default: the one that was scored")
    _model_flags(command)


def _file_flags(command: ArgumentParser) -> Any:
    group = command.add_argument_group("your own files")
    group.add_argument("--question-column", metavar="NAME", help="default: question or text")
    group.add_argument("--option-columns", metavar="NAME[,…]", help="default: choices, options, or A, B, …")
    return group


def _model_flags(command: ArgumentParser) -> None:
    add = command.add_argument_group("local models").add_argument
    add("--dtype", metavar="D", help="float32, bfloat16 or float16 (default: bfloat16 on CUDA, else float32)")
    add("--device", metavar="D", help="cpu, cuda, cuda:1, mps, or auto to spread over all GPUs")
    add("--revision", help="a branch, tag or commit of the model")
    add("--max-length", metavar="TOKENS", type=int, help="default: the model's own limit")
    add("--share-prefixes", action=BooleanOptionalAction, help="the fast path (default: on)")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")


def _server_flags(command: ArgumentParser) -> None:
    add = command.add_argument_group("served models").add_argument
    add("--base-url", metavar="URL", help="an OpenAI-compatible server: http://localhost:8000/v1")
    add("--api-key-env", metavar="NAME", help="the variable that holds the key (default OPENAI_API_KEY)")
    add("--concurrency", metavar="N", type=int, help="requests at once (default 8)")
    add("--timeout", metavar="SECONDS", type=float, help="default 60")
    add("--retries", metavar="N", type=int, help="default 4")
    add("--top-logprobs", metavar="K", type=int, help="default 20")


def _answer_format(add: Any) -> None:
    add(
        "--answer-format",
        choices=["letter", "text", "index0", "index1"],
        help="where the answers leave a doubt",
    )


def _sampling_temperature(add: Any) -> None:
    add("--sampling-temperature", metavar="TAU", type=float, help="undo this, if the scores include it")


def _pairs(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise ArgumentTypeError("write KEY=VALUE, with commas between several")
    return {key.strip(): value.strip() for key, _, value in pairs}
