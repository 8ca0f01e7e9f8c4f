"""What the figures mean, in plain words."""

from collections import Counter

from llmcal.errors import first_few
from llmcal.evaluation.verdicts import CHANCE, CHANCE_CAVEAT
from llmcal.report.content import Entry, Json
from llmcal.report.tables import temperature_name
from llmcal.stats.batch import MIN_QUESTIONS

EXAMPLE_SAMPLING_TEMPERATURE = 0.7


def tally(run: Json) -> list[str]:
    """How the verdicts fall over a run's tasks."""
    counts = Counter(task["verdict"] for task in run["tasks"].values())
    if counts.total() < 2:
        return []
    listed = "; ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    caveat = (
        f" At chance, {CHANCE_CAVEAT}." if CHANCE in counts and run["pooled"]["verdict"] != CHANCE else ""
    )
    return [f"Of {counts.total()} tasks: {listed}.{caveat}"]


def scaling(entry: Entry) -> list[str]:
    """Whether the calibration temperature helped."""
    task = entry.figures
    if task["outcome"] != "every option":
        return [
            "With only confidence and correct there is no T, and NLL and Brier are those of right against "
            "wrong. `llmcal fit --method platt` or `isotonic` can correct the confidence."
        ]
    if not task["after"]:
        return [f"No T is fitted: that takes {MIN_QUESTIONS} distinct questions or more."]
    low, high = task["gain"]["intervals"]["nll"]
    effect = "helps" if low > 0 else "hurts" if high < 0 else "makes no clear difference"
    lines = [
        f"Scaling by T = {task['calibration_temperature']:.2f} {effect}: out of sample, ECE goes from "
        f"{task['before']['ece']:.3f} to {task['after']['ece']:.3f}, and the gain in NLL is "
        f"{task['gain']['nll']:z.3f} ({low:z.3f} to {high:z.3f})."
    ]
    vector = task["calibrators"]["vector"]
    if vector["accuracy"] > task["accuracy_interval"][1] and vector["nll"] < task["after"]["nll"]:
        lines.append(
            "The model favours some options over others: `llmcal fit --method vector` corrects that, and "
            f"lifts accuracy to {vector['accuracy']:.1%} out of sample."
        )
    return lines


def transfer(run: Json) -> list[str]:
    if not (found := run["transfer"]):
        return []
    low, high = found["per_task_gain_interval"]
    choice = (
        "fit one for each task (`llmcal fit --per-task`)"
        if low > 0
        else "the pooled T does better"
        if high < 0
        else "these questions cannot tell the two apart"
    )
    lines = [
        f"NLL is {found['nll_pooled_temperature']:.3f} with one pooled T and "
        f"{found['nll_temperature_per_task']:.3f} with a T for each task: {choice}."
    ]
    if harmful := found["harmful"]:
        worst = (
            f"the T of {h['fitted_on']} on {h['judged_on']} (NLL {h['nll_change']:+.2f})" for h in harmful
        )
        lines.append(f"T does not carry over. Clearly worse than no scaling: {first_few(worst, 3)}.")
    return lines


def temperatures(entry: Entry) -> list[str]:
    """Which temperature to use for which purpose."""
    task = entry.figures
    if not (sampling := task["sampling"]):
        return []
    grid = {row["sampling_temperature"]: row for row in sampling["grid"]}
    sampled = [tau for tau in grid if tau]
    # The lowest τ that is near the best: a smaller lead is noise.
    near = max(row["accuracy"] for row in grid.values()) - 0.25 / task["n"] ** 0.5
    single = min(tau for tau in grid if grid[tau]["accuracy"] >= near)
    vote = max(sampled, key=lambda tau: grid[tau]["vote_accuracy"])
    shares = min(sampled, key=lambda tau: grid[tau]["vote_nll"])
    lines = [
        f"For one right answer, take the top option ({task['accuracy']:.1%}). If you must generate it, "
        f"{'τ = ' * bool(single)}{temperature_name(single)} is as good as any "
        f"({grid[single]['accuracy']:.1%}, where τ = 1 gives {grid[1]['accuracy']:.1%}). "
        "Lowering τ changes which answers you get, not what the model knows.",
        f"For a majority of {sampling['votes']} samples, τ = {vote:g} is the most accurate "
        f"({grid[vote]['vote_accuracy']:.1%}). If the vote shares are to be the confidence, τ = {shares:g} "
        "has the lowest NLL.",
    ]
    if (grid[1]["off_option"] or 0) > 0.5:
        lines[1] = (
            "Most samples are not an option word for word, and count as wrong here even if they mean the "
            "right one. In letter style, a capable model keeps to the options."
        )
    if task["verdict"] == CHANCE:
        lines = ["The model does no better than chance here, so no sampling temperature makes it reliable."]
    if (fitted := task["calibration_temperature"]) is None:
        lines += scaling(entry)
    else:
        tau, (low, _) = EXAMPLE_SAMPLING_TEMPERATURE, task["gain"]["intervals"]["nll"]
        lines += [
            f"To report confidence, divide the options' log-probabilities by T = {fitted:.2f} and "
            f"renormalise. No answer changes, and ECE goes from {task['before']['ece']:.3f} to "
            f"{task['after']['ece']:.3f} out of sample."
            + " The gain is within noise, so T = 1 would do too."
            * (low <= 0),
            f"If the log-probabilities already include τ, divide by T/τ instead: {fitted / tau:.2f} at "
            f"τ = {tau}. That holds for single-token options, without top-k or top-p. `fit` and `predict` "
            "undo the τ given as --sampling-temperature.",
        ]
    if not sampling["whole_vocabulary"]:
        lines.append(
            "These scores lack the log-probabilities under each τ, so this compares among the options "
            "alone, as if every sample were one of them. A local run stores them in letter style, or with "
            "--store-grid."
        )
    return lines


def drawn(entry: Entry) -> str:
    seen = entry.figures["sampling"]["observed"]
    filters = " and ".join(f"{name} = {seen[name]}" for name in ("top_k", "top_p") if seen[name])
    return (
        f"Observed: {seen['samples']} real samples for each of the first {seen['questions']} questions."
        + (f" They were drawn with {filters}, which the prediction leaves out." if filters else "")
    )
