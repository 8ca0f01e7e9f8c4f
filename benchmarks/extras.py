"""What --orders and --hidden-states cost, and --orders all beside anyjev. Needs the `bench` extra."""

from functools import partial
from typing import Any

from anyjev import Decider, Question
from anyjev.backends.hf import HFBackend
from common import SHARED, SMOL, in_turns, processor, show, start
from workloads import counting_tokens, first_questions, score

from llmcal.adapters.hf.loading import open_local

INSTRUCTION = "What is the topic of this news item?"


def counted(model: Any, job: Any) -> int:
    with counting_tokens(model) as counts:
        job()
    return sum(counts)


def table(title: str, jobs: dict[str, Any], questions: int, repeats: int) -> None:
    """Each job gives its count of tokens. The first is the one to compare with."""
    seconds, tokens = in_turns(jobs, repeats)
    first = seconds[next(iter(jobs))]
    rows = [
        [name, f"{spent:.1f}", f"{spent / first:.2f}", f"{questions / spent:.1f}", f"{tokens[name]:,}"]
        for name, spent in seconds.items()
    ]
    show(title, ["", "seconds", "over the first", "decisions a second", "tokens"], rows)


if __name__ == "__main__":
    arguments = start(__doc__, model=SMOL, limit=100, repeats=3)
    adapter, limit = open_local(arguments.model, device="cpu"), arguments.limit

    def ours(name: str, count: int = limit, **flags: Any) -> Any:
        return partial(counted, adapter.model, partial(score, adapter, first_questions(name, count, **flags)))

    print(processor())
    ours("arc_easy", 4)()
    jobs = {f"--orders {count}": ours("arc_easy", style="letter", orders=count) for count in (1, 4)}
    table("arc_easy by letter", jobs, limit, arguments.repeats)

    news = str(SHARED / "labelled/agnews_test.csv")
    for name, flags in (("arc_easy", {}), (news, {"instruction": INSTRUCTION})):
        jobs = {"plain": ours(name, **flags), "--hidden-states": ours(name, hidden_states=True, **flags)}
        table(name.rpartition("/")[2], jobs, limit, arguments.repeats)

    flags = {"instruction": INSTRUCTION, "style": "letter", "chat": True, "orders": "all"}
    task, backend = first_questions(news, limit // 4, **flags), HFBackend(arguments.model, "cpu", "float32")
    texts, question = [one.text for one in task.questions], Question.choice(INSTRUCTION, task.prompt.labels)
    jobs = {"llmcal": ours(news, limit // 4, **flags)}
    for shared in ("auto", True):
        decide = partial(Decider(backend, shared_prefix=shared).decide_batch, texts, question)
        jobs[f"anyjev, shared_prefix={shared}"] = partial(counted, backend.model, decide)
    table("agnews, four rotations, in the chat template", jobs, len(texts), arguments.repeats)
