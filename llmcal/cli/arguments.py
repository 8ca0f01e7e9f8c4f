"""The commands' flags. A flag that is not given is left out, so that each default stands in one place."""

from argparse import (
    SUPPRESS,
    Action,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
    RawDescriptionHelpFormatter,
)
from typing import Any, NoReturn

from llmcal.errors import printable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCE = "a run's folder, a Parquet file of scores, lm-eval logs, batch output, or a table of predictions"
NORMALIZE = "first divide each option's score by its length, or take off its score without the question"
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
        self.register("action", None, _Once)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"llmcal: error: {printable(message)}. See `{self.prog} --help`\n")


class _Once(Action):
    """Left to itself, argparse would keep only the last of two values."""

    def __call__(self, parser: ArgumentParser, found: Namespace, value: Any, flag: str | None = None) -> None:
        earlier = getattr(found, self.dest, value)
        if isinstance(earlier, dict) and all(earlier.get(key, new) == new for key, new in value.items()):
            value = earlier | value
        elif earlier != value:
            parser.error(f"{flag} is given twice, as {earlier} and as {value}")
        setattr(found, self.dest, value)


class _Switch(BooleanOptionalAction):
    def __call__(self, parser: ArgumentParser, found: Namespace, value: Any, flag: str | None = None) -> None:
        earlier = getattr(found, self.dest, None)
        super().__call__(parser, found, value, flag)
        if earlier not in (None, getattr(found, self.dest)):
            parser.error(f"{' and '.join(self.option_strings)} are both given")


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
        ("preview", _preview, "show the prompts that a model would see", " --task questions.csv"),
        (
            "score",
            _score,
            "score a model on tasks, fit T and report",
            f" --model {MODEL} --task starter --out runs/smol",
        ),
        ("report", _report, "report on stored scores, or rank several runs", " runs/smol"),
        ("fit", _fit, "fit a calibrator to deploy", " runs/smol --max-error 0.1 --out calibrator.json"),
        (
            "predict",
            _predict,
            "apply a calibrator",
            f" --calibrator c.json new.csv --model {MODEL} --out answers.csv",
        ),
        ("serve", _serve, "answer questions over HTTP", " --calibrator calibrator.json --log answers.jsonl"),
        (
            "check",
            _check,
            "tell whether a calibrator still holds on new data",
            " --calibrator calibrator.json answers.jsonl",
        ),
        ("compare", _compare, "compare the sampling and the calibration temperature", " runs/smol --sample"),
        (
            "sweep",
            _sweep,
            "score every combination in a config, and rank the runs",
            " sweep.yaml --out runs/sweep",
        ),
        ("tasks", lambda _: None, "list the built-in tasks", ""),
    ):
        description, epilog = f"{about[0].upper()}{about[1:]}.", f"example:\n  llmcal {name}{example}"
        usage = (
            "%(prog)s --model ID_OR_DIR --task NAME_OR_FILE[,…] --out DIR [more flags]"
            if name == "score"
            else None
        )
        add_flags(commands.add_parser(name, help=about, description=description, epilog=epilog, usage=usage))
    return root


def _score(command: ArgumentParser, out: str = "the run's folder; the same command resumes in it") -> None:
    add = command.add_argument_group("what most runs need").add_argument
    add("--model", metavar="ID_OR_DIR", help="a Hugging Face model, a folder, or a served model's name")
    add(
        "--task",
        **_listed("NAME_OR_FILE"),
        help="see `llmcal tasks`; or a file of questions, or a task's YAML",
    )
    add("--out", metavar="PATH", help=out)
    add("--limit", metavar="N", type=int, help="take each task's first N questions")
    add("--chat", action=_Switch, help="use the model's chat template")
    add = command.add_argument_group("the prompt").add_argument
    add("--shots", metavar="K", type=int, help="examples before each question (default 0)")
    add(
        "--style",
        choices=["letter", "cloze", "open"],
        help="score the options' letters or their text, or let the model write",
    )
    add("--instruction", metavar="TEXT", help="put before the questions")
    add("--chat-args", metavar="KEY=VALUE[,…]", type=_pairs, help="for the chat template")
    add = _question_flags(command).add_argument
    add("--answer-column", metavar="NAME", help="default: answer or label")
    _answer_format(add)
    add("--labels", **_listed("LABEL"), help="the fixed labels of a classification task")
    add("--unlabelled", action="store_true", help="score questions that have no answers, for `predict`")
    add = command.add_argument_group("more to go by").add_argument
    add(
        "--hidden-states",
        action="store_true",
        help="keep a summary of them, for `fit --method probe` or auto",
    )
    add("--orders", metavar="K|all", help="put each question in K rotations of its options")
    add("--pmi", action="store_true", help="also score each option without the question")
    add("--think", metavar="TOKENS", type=int, help="let the model reason for up to so many tokens first")
    add(
        "--confidence",
        **_listed("SIGNAL"),
        help="logits (default), votes, stated, self-check",
    )
    add("--votes", metavar="K", type=int, help="samples for each question (default 10)")
    add("--sampling-temperature", metavar="TAU", type=float, help="of the votes (default 1)")
    add = command.add_argument_group("the run").add_argument
    add("--subset", metavar="N", type=int, help="take N random questions of each task")
    add("--stop-within", metavar="SHARE", type=float, help="stop once T is known so well: 0.1 is ±10%%")
    add("--seed", type=int, help="for --subset, --stop-within, votes and chosen shots (default 0)")
    add("--config", metavar="FILE", help="these settings as YAML, or a shipped config's name; flags win")
    add(
        "--data-dir",
        metavar="DIR",
        help="local copies of the data sets (default: $LLMCAL_DATA_DIR, or the Hub)",
    )
    add("--overwrite", action="store_true", help="replace all scores in the folder")
    add(
        "--store-grid",
        action=_Switch,
        help="store what `compare` needs to be exact (default: in letter style)",
    )
    add("--sampling-temperatures", **_listed("TAU"), help="add these to that grid")
    _model_flags(command)
    _server_flags(command)


def _preview(command: ArgumentParser) -> None:
    _score(command, out="a file, such as prompts.jsonl, for a row with each question's prompt")


def _report(command: ArgumentParser) -> None:
    add = command.add_argument
    add("sources", metavar="SOURCE", nargs="+", help=SOURCE)
    add("--out", metavar="DIR", help=REPORT_OUT)
    add("--bins", metavar="N", type=int, help="for ECE (default 10)")
    add("--binning", choices=["width", "mass"], help="bins of equal width (default) or equal count")
    add("--normalize", choices=["none", "chars", "pmi"], help=NORMALIZE)
    _figures(add)
    _table_flags(command)


def _fit(command: ArgumentParser) -> None:
    add = command.add_argument
    add("sources", metavar="SOURCE", nargs="+", help=SOURCE)
    add("--out", metavar="FILE.json", required=True, help="where to write the calibrator")
    add(
        "--method",
        choices=["temperature", "auto", "vector", "platt", "isotonic", "combined", "probe"],
        help="default: temperature",
    )
    add("--no-guard", dest="guard", action="store_false", help="plain maximum likelihood")
    add("--per-task", action="store_true", help="a fit for each task, and not one for all")
    add("--normalize", choices=["none", "chars", "pmi"], help=NORMALIZE)
    _included_temperature(add)
    add = command.add_argument_group("decisions").add_argument
    add("--max-error", metavar="E", type=float, help="abstain so that at most this share of answers is wrong")
    add("--delta", type=float, help="the chance that this guarantee fails (default 0.05)")
    add("--coverage", metavar="C", type=float, help="give answer sets that hold the right option so often")
    add("--cost-wrong", metavar="COST", type=float, help="abstain by cost: that of a wrong answer")
    add("--cost-abstain", metavar="COST", type=float, help="and that of abstaining")
    _table_flags(command)


def _predict(command: ArgumentParser) -> None:
    command.add_argument(
        "source", metavar="INPUT", help="stored scores, a table of logits, or with --model new questions"
    )
    command.add_argument(
        "--out", metavar="FILE", required=True, help=".csv, .tsv, .xlsx, .json, .jsonl or .parquet"
    )
    _applying(command)


def _check(command: ArgumentParser) -> None:
    add = command.add_argument
    add("source", metavar="SOURCE", help="what `predict` takes, its output, or the service's log")
    add("--out", metavar="DIR", help="where to write check.json and check.html")
    add(
        "--margin",
        type=float,
        help="by which a promise may be missed and still hold (default: half of it, at most 0.05)",
    )
    add(
        "--drift-size",
        metavar="SHARE",
        type=float,
        help="the least shift that counts as drift (default 0.05)",
    )
    _applying(command).add_argument("--answer-column", metavar="NAME", help="default: answer or label")


def _applying(command: ArgumentParser) -> Any:
    add = command.add_argument
    add("--calibrator", metavar="FILE.json", required=True, help="from `llmcal fit`")
    add("--model", metavar="ID_OR_DIR", help="ask this model, with the calibrator's prompt")
    add("--force", action="store_true", help="accept another model or prompt format than the calibrator's")
    _included_temperature(add)
    group = _question_flags(command)
    _table_flags(command)
    _model_flags(command)
    _server_flags(command)
    return group


def _serve(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--calibrator",
        **_listed("FILE.json"),
        required=True,
        help="each is named after its file's stem",
    )
    add("--model", metavar="ID_OR_DIR", help="default: the calibrators' own")
    add("--host", help="default 127.0.0.1; any other needs $LLMCAL_API_KEY or --allow-no-key")
    add("--port", type=int, help="default 8080")
    add("--log", metavar="FILE.jsonl", help="record each answer, for `llmcal check`")
    add("--log-text", action="store_true", help="with the users' questions too")
    add(
        "--max-queue",
        metavar="N",
        type=int,
        help="questions that may wait before others get a 429 (default 128)",
    )
    add("--allow-no-key", action="store_true", help="listen beyond this machine without a key")
    add("--force", action="store_true", help="accept another model than the calibrators'")
    _model_flags(command)
    _server_flags(command)


def _compare(command: ArgumentParser) -> None:
    add = command.add_argument
    add("source", metavar="SOURCE", help=SOURCE)
    add("--out", metavar="DIR", help=REPORT_OUT)
    add("--votes", metavar="K", type=int, help="samples in a majority vote (default 5)")
    _figures(add)
    add = command.add_argument_group("real samples").add_argument
    add("--sample", action="store_true", help="load the model, and check the prediction by sampling")
    add("--samples", metavar="N", type=int, help="for each question and temperature (default 50)")
    add("--limit", metavar="N", type=int, help="questions of each task (default 50)")
    add("--seed", type=int, help="default 0")
    add("--top-k", metavar="K", type=int, help="default: off")
    add("--top-p", metavar="P", type=float, help="default: off")
    add("--model", metavar="ID_OR_DIR", help="default: the one that was scored")
    _table_flags(command)
    _model_flags(command)


def _sweep(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "config",
        metavar="CONFIG",
        help="a run's config in which model, shots, style, chat and instruction may be lists",
    )
    add(
        "--out",
        metavar="DIR",
        help="gets a folder for each run, and the report; the same command resumes in it",
    )
    add("--limit", metavar="N", type=int, help="take each task's first N questions")
    add("--data-dir", metavar="DIR", help="local copies of the data sets")
    _figures(add)


def _question_flags(command: ArgumentParser) -> Any:
    group = command.add_argument_group("your own questions")
    group.add_argument(
        "--question-column", metavar="NAME", help="default: question or text; a.b is a nested field"
    )
    group.add_argument("--option-columns", **_listed(), help="default: choices, options, or A, B, …")
    group.add_argument(
        "--context-columns",
        **_listed(),
        help="put before the question (default: passage or context; or none)",
    )
    group.add_argument(
        "--no-header", action="store_true", help="the columns are the question, the options and the answer"
    )
    return group


def _table_flags(command: ArgumentParser) -> None:
    add = command.add_argument_group("your own predictions").add_argument
    add("--score-columns", **_listed(), help="default: logit_*, logprob_* or prob_*")
    add("--score-type", choices=["logit", "logprob", "prob"], help="where their names do not say")
    add("--label-column", metavar="NAME", help="the right answer (default: label)")
    add("--prediction-column", metavar="NAME", help="the answer that was given, beside a confidence")
    add(
        "--confidence-column", **_listed(), help="default: confidence; several are ranked and can be combined"
    )
    add("--correct-column", metavar="NAME", help="true or false (default: correct)")
    add("--task-column", **_listed(), help="groups the rows (default: task)")
    add("--id-column", metavar="NAME", help="default: id")
    add("--answer-key", metavar="FILE", help="a table of id and label")
    _answer_format(add)


def _model_flags(command: ArgumentParser) -> None:
    add = command.add_argument_group("local models").add_argument
    add("--dtype", metavar="D", help="float32, bfloat16 or float16 (default: bfloat16 on CUDA, else float32)")
    add("--device", metavar="D", help="cpu, cuda, cuda:1, mps, or auto to spread over all GPUs")
    add("--revision", help="a branch, tag or commit of the model")
    add("--max-length", metavar="TOKENS", type=int, help="default: the model's own limit")
    add("--share-prefixes", action=_Switch, help="the fast path (default: on)")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")


def _server_flags(command: ArgumentParser) -> None:
    add = command.add_argument_group("served models").add_argument
    add("--base-url", metavar="URL", help="such as http://localhost:8000/v1")
    add("--api", choices=["openai", "systemone"], help="the one that the server speaks (default: openai)")
    add("--api-key-env", metavar="NAME", help="the variable that holds the key (default OPENAI_API_KEY)")
    add("--extra-body", metavar="JSON", help="fields to add to each request; null takes one out")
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


def _included_temperature(add: Any) -> None:
    add("--sampling-temperature", metavar="TAU", type=float, help="undo this, if the scores include it")


def _figures(add: Any) -> None:
    add("--figures", choices=["png", "pdf", "svg"], help="the format of the files in plots/ (default: png)")


def _listed(item: str = "NAME") -> dict[str, Any]:
    """For a flag whose values have commas between them, and add up if it is given again."""
    return {"metavar": f"{item}[,…]", "action": "extend", "type": lambda text: text.split(",")}


def _pairs(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise ArgumentTypeError("write KEY=VALUE, with commas between several")
    return {key.strip(): value.strip() for key, _, value in pairs}
