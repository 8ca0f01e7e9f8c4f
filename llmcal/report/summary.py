"""What the metrics mean, in plain words: the summary that opens a report, and remarks on its tables."""

from collections import Counter
from dataclasses import dataclass

from llmcal.errors import first_few
from llmcal.evaluation.schema import (
    STORED,
    Calibrated,
    Cause,
    Content,
    Decision,
    Entry,
    Estimate,
    Metrics,
    Outcome,
    Run,
    Sampling,
    Share,
    Verdict,
    ranked,
    run_label,
)
from llmcal.report import slices
from llmcal.report.next_steps import Step, arguments, to_fit
from llmcal.report.tables import temperature_name
from llmcal.risk.evidence import SUSPECTS_FILE
from llmcal.settings import MAX_SAMPLING_TEMPERATURE
from llmcal.stats.batch import MIN_QUESTIONS

WORTH_IT = 0.1  # the share answered in hindsight from which more labels may help
TRUSTED_GAP = 0.05  # the most that ECE may be, at the top of its interval, for confidence to be trusted
EXAMPLE_SAMPLING_TEMPERATURE = 0.7
FLATTENING = "Calibration can only flatten such guesses, which lowers the ECE and makes no answer better."
CAUSES_SHOWN = 3
TWO_TEMPERATURES = (
    "The sampling temperature τ (tau) is the `temperature` of an API: it sets how randomly the model picks "
    "its words, and so changes its answers. Greedy means τ = 0. The calibration temperature T divides the "
    "options' scores afterwards, and changes only the confidence.",
    'Accuracy is the chance that one sampled reply is right, and "not an option" that it is none of the '
    "options. ECE is the mean gap between confidence and accuracy, and NLL punishes sure errors most: for "
    "both, lower is better. A vote samples several replies and takes the commonest, with its share of the "
    "replies as the confidence.",
)
GUARANTEES = {
    "exact": "The guarantee is exact: it is tested on labels that did not shape the ranking.",
    "cross-validated": (
        "The guarantee is cross-validated, and so approximate: the same labels fit the calibrator and test "
        "it. Confirm it on fresh labels with `llmcal check`."
    ),
}


@dataclass(frozen=True)
class Summary:
    """Whether to trust the model, how much to automate, and what to run next. Any text may be empty.

    Every number after calibration is that of the calibrator which `fit` writes by default.
    """

    entry: Entry  # of the only run, or the most accurate one
    ranking: str
    trust: str
    estimates: str  # what a partly labelled source's labels say of all its rows
    calibration: str
    automation: str
    step: Step
    failing: str  # the worst slice
    mend: Step | None  # for that slice

    @property
    def sentences(self) -> list[str]:
        trust = f"{self.entry.title}. {self.trust}"
        findings = self.estimates, self.calibration, self.automation, self.failing
        return list(filter(None, [self.ranking, trust, *findings]))


def summarize(report: Content) -> Summary:
    entry = ranked(report)[0]
    return Summary(
        entry=entry,
        ranking=_gate(report) or _ranking(report),
        trust=_trust(entry),
        estimates=_estimates(entry),
        calibration=_calibration(entry) + _better_method(entry),
        automation=_automation(entry) or slices.stored_rule(entry),
        step=_next_step(report, entry),
        failing=slices.failing(entry),
        mend=slices.mend(report, entry),
    )


def _gate(report: Content) -> str:
    if not (gate := report.get("gate")) or not (accuracy := gate["accuracy"]):
        return ""
    (old, new), nll = report["runs"], gate["nll"]
    changes = f"On {gate['n']:,} shared questions, accuracy moved by {-100 * accuracy['by']:+z.1f} points"
    changes += f", and NLL after calibration by {nll['by']:+z.3f}" if nll else ""
    if clear := [name for name, test in (("accuracy", accuracy), ("NLL", nll)) if test and test["is_clear"]]:
        return f"Failed: {new} is clearly worse than {old} in {' and '.join(clear)}. {changes}."
    missed = f"A fall of up to {100 * accuracy['could_miss']:.1f} points could have been missed."
    return f"Passed: {new} is not clearly worse than {old}. {changes}. {missed}"


def _ranking(report: Content) -> str:
    if not (ranks := report.get("ranking")):
        return ""
    best = run_label(report, ranks[0]["run"])
    first = f"{best} ({ranks[0]['accuracy']:.1%}) is the most accurate of {len(ranks)} runs"
    first += f" that finished ({len(report['failures'])} failed)" if report.get("failures") else ""
    close = [run_label(report, rank["run"]) for rank in ranks[1:] if rank["within_noise"]]
    if not close:
        return f"{first}, and clearly so."
    others = first_few(close) if len(close) <= 2 else f"{len(close)} others"
    return f"{first}, but its lead over {others} is within noise."


def _trust(entry: Entry) -> str:
    task, before = entry.metrics, entry.metrics["before"]
    verdict, widest = Verdict(task["verdict"]), (before["intervals"]["ece"] or [0, 1])[1]
    if verdict is Verdict.NO_PROBABILITIES:
        return task["verdict_text"]
    opening = f"The model is {verdict}"
    if verdict in (Verdict.CALIBRATED, Verdict.CHANCE) and not entry.methods:
        opening = f"With {task['n']:,} question(s), there are too few to judge the model"
    elif verdict is Verdict.CALIBRATED and widest > TRUSTED_GAP:
        opening += f", though {task['n']:,} questions cannot rule out an ECE of {widest:.3f}"
    elif verdict is Verdict.CALIBRATED:
        opening += ", so its confidence can be trusted"
    rates = f"it is {before['confidence']:.0%} sure on average, and right {task['accuracy']:.0%} of the time"
    return " ".join([f"{opening}: {rates}.", *_cause(task)])


def _cause(task: Metrics) -> list[str]:
    """Why the model is at chance, where its scores show it."""
    if task.get("chance_cause") == Cause.LENGTH:
        return [
            "The options' lengths decide its answers. With each score divided by its length (acc_norm, or "
            f"--normalize chars), it is right {task['accuracy_norm']:.0%} of the time."
        ]
    if task.get("chance_cause") == Cause.ONE_LETTER:
        return ["It gives nearly every question the same letter. --style cloze scores the options' texts."]
    return []


def _only_guesses(entry: Entry) -> bool:
    """Whether the model is at chance, and the default calibrator's answers are not clearly better."""
    found, task = entry.default, entry.metrics
    return task["verdict"] == Verdict.CHANCE and not (found and found.accuracy > task["accuracy_interval"][1])


def _calibration(entry: Entry) -> str:
    if not (found := entry.default):
        too_few = f"No calibration is fitted on fewer than {MIN_QUESTIONS} distinct questions."
        return "" if entry.methods else too_few
    if _only_guesses(entry):
        return FLATTENING
    how = "The stored calibrator" if found.method == STORED else f"The default calibrator ({found.method})"
    if found.calibration_temperature:
        how = f"A calibration temperature of {found.calibration_temperature:.2f}"
        how += ", adjusted for each task that differs," if entry.task is None else ""
    before, after = (f"{stage['ece']:.3f}" for stage in (found.before, found.after))
    gap = "the mean gap between confidence and accuracy (ECE)"
    if entry.metrics["verdict"] == Verdict.NO_PROBABILITIES:
        accuracy = f"{how} is right on {found.accuracy:.0%} of questions that the fit never saw"
        return f"{accuracy}, and {gap} is {after}."
    if _nll_gain(found)[0] <= 0:
        return f"{how} brings no clear gain: {gap} is {before} before it, and {after} after."
    if abs(found.accuracy - entry.metrics["accuracy"]) >= 0.01:
        gap = f"the accuracy to {found.accuracy:.0%}, and {gap}"
    return f"{how} takes {gap} from {before} to {after}, on questions that the fit never saw."


def _better_method(entry: Entry) -> str:
    """Names a method that does clearly better than the default. Its metrics stay in its own row."""
    if not (found := entry.default) or found.method not in entry.methods or _only_guesses(entry):
        return ""
    to_beat = entry.methods[found.method]["gain"]["intervals"]["nll"] or [0, 0]
    # Vector scaling can learn where the right answer stands, so it has a test of its own.
    vector_helps = found.method == "temperature" and entry.metrics.get("favours_options")
    better = []
    for name, method in entry.methods.items():
        helps = vector_helps if name == "vector" else method["gain"]["nll"] > to_beat[1]
        if helps and not method.get("is_own"):  # `fit` does not have the user's own
            better.append(name)
    best = min(better, key=lambda name: entry.methods[name]["nll"], default=None)
    return f" --method {best} does better here: see the page's table of methods." if best else ""


def _nll_gain(found: Calibrated) -> list[float]:
    return found.gain["intervals"]["nll"] or [0, 0]


def _decision(entry: Entry) -> Decision | None:
    return entry.metrics.get("decisions", {}).get(entry.default.method) if entry.default else None


def _automation(entry: Entry) -> str:
    if not (decision := _decision(entry)):
        return ""
    shares = decision["shares"]
    if reached := [share for share in shares if share["guaranteed"]]:
        parts = [
            f"about {one['guaranteed']:.0%} with at most {one['max_error']:.0%} wrong" for one in reached
        ]
        return f"Of such questions you can automate {', or '.join(parts)}. {conditions(entry)}"
    last, outlook = shares[-1], "Even its surest answers are wrong too often."
    if last["hindsight"] >= WORTH_IT:
        outlook = f"In hindsight {last['hindsight']:.0%} would do, so more labels may help."
    nothing = f"Nothing can be automated with a guarantee yet, even at {last['max_error']:.0%} wrong."
    return f"{nothing} {conditions(entry) or outlook}"


def conditions(entry: Entry) -> str:
    """The kind of guarantee that is reached, the labels that it hides, and what blocks a better one."""
    decision = _decision(entry)
    assert decision
    shares = decision["shares"]
    is_reached = any(share["guaranteed"] for share in shares)
    text = (GUARANTEES[decision.get("guarantee", "exact")] if is_reached else "") + _neglect(entry, shares)
    if blocked := [share for share in shares if "sure_errors" in share]:
        text += (
            f" What blocks a guarantee of {blocked[-1]['max_error']:.0%} is {blocked[-1]['sure_errors']} "
            "sure answers that disagree with their labels. The labels may be the wrong ones: see "
            f"{SUSPECTS_FILE}."
        )
    return text.strip()


def offers(report: Content, entry: Entry) -> list[tuple[Share, Step | None]]:
    """Each error rate that the page lets a reader pick, with the `fit` that certifies it, if that can."""
    found, decision = [], _decision(entry)
    for share in decision.get("offers", []) if decision else []:
        settings = {name: share.get(name) for name in ("max_error", "min_recall")}
        found.append((share, to_fit(report, entry, settings, "") if share["guaranteed"] else None))
    return found


def _neglect(entry: Entry, shares: list[Share]) -> str:
    """Names the labels that an overall error rate would hide."""
    recalls = {label: recall for share in shares for label, recall in share.get("min_recall", {}).items()}
    found = [one for one in entry.metrics.get("rare_labels", ()) if one["label"] in recalls]
    if not found:
        return ""
    caught = first_few(f"{one['recall']:.0%} of the {one['n']:,} rows of {one['label']}" for one in found)
    wanted = first_few(f"{recall:.0%} for {label}" for label, recall in recalls.items())
    return (
        f" An overall error rate hides that the model recognises only {caught}. Where it would, these shares "
        f"also guarantee a recall: {wanted}."
    )


def _estimates(entry: Entry) -> str:
    if not (found := entry.metrics.get("estimates")):
        return ""

    def share(estimate: Estimate) -> str:
        low, high = estimate["interval"]
        return f"{estimate['value']:.1%} ({low:.1%} to {high:.1%})"

    shares = [f"{name} {share(estimate)}" for name, estimate in found["shares"].items()]
    of_labels = f", and the true shares are {first_few(shares, 4)}" if shares else ""
    return (
        f"If the {found['labelled']:,} labelled rows are a random sample of all {found['n']:,}, the model is "
        f"right on {share(found['accuracy'])} of those{of_labels}."
    )


def _next_step(report: Content, entry: Entry) -> Step:
    task, run = entry.metrics, entry.run_content
    source, cause = run.get("source", ["SOURCE"]), task.get("chance_cause")
    if not entry.methods:
        return Step("Label a few hundred questions, and run this again.")
    if STORED in entry.methods:
        return Step("To test the stored calibrator's guarantees on these questions, run `llmcal check`.")
    if _only_guesses(entry) and cause == Cause.LENGTH:
        purpose = "Judge the model by its scores per character."
        return Step(purpose, "report", [*source, *arguments([], {"normalize": "chars"})])
    if _only_guesses(entry) and cause == Cause.ONE_LETTER:
        words = run.get("in_cloze_style", [])
        purpose = "Score it again with --style cloze, into another folder."
        return Step(purpose, "score", words) if words else Step(purpose)
    settings = task.get("recommended", {})  # an older report holds none
    purpose = "Fit a calibrator that corrects the confidence."
    if "max_error" in settings:
        purpose = "Fit a calibrator that abstains where it is unsure. Choose the rate by what an error costs."
    elif _only_guesses(entry):
        purpose = "A fit only makes it admit to guessing. For answers, add --shots or score a stronger model."
    return to_fit(report, entry, settings, purpose)


def tally(run: Run) -> list[str]:
    """How the verdicts fall over a run's tasks."""
    counts = Counter(task["verdict"] for task in run["tasks"].values())
    if counts.total() < 2:
        return []
    listed = "; ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    caveat = " At chance, a low ECE after scaling only means that the model now admits to guessing."
    causes = [f"{name}: {text}" for name, task in run["tasks"].items() for text in _cause(task)]
    tallied = f"Of {counts.total()} tasks: {listed}.{caveat if Verdict.CHANCE in counts else ''}"
    return [tallied, *slices.mean_over_tasks(run), *causes[:CAUSES_SHOWN]]


def stopping(run: Run) -> list[str]:
    if not (stopped := run.get("stopped")):
        return []
    return [
        f"The run stopped after a random {stopped['scored']:,} of its {stopped['of']:,} questions: "
        f"{stopped['reason']}. The same command without --stop-within scores the rest."
    ]


def scaling(entry: Entry) -> list[str]:
    """Whether a calibration temperature of the task's own helps."""
    if entry.metrics["outcome"] == Outcome.CONFIDENCE:
        return ["With only a confidence there is no T, and NLL and Brier are of right against wrong."]
    if STORED in entry.methods:
        return ['"After" is after the stored calibrator.']
    if not (scaled := entry.scaled):
        return [f"No T is fitted: that takes {MIN_QUESTIONS} distinct questions or more."]
    if entry.metrics["verdict"] == Verdict.CHANCE:
        return ["T can only flatten its guesses."]
    low, high = _nll_gain(scaled)
    effect = "helps" if low > 0 else "hurts" if high < 0 else "makes no clear difference"
    how = "each task's shrunk T" if entry.task is None else f"T = {scaled.calibration_temperature:.2f}"
    return [
        f"Scaling by {how} alone {effect}: out of sample, ECE goes from "
        f"{scaled.before['ece']:.3f} to {scaled.after['ece']:.3f}, and the gain in NLL is "
        f"{scaled.gain['nll']:z.3f} ({low:z.3f} to {high:z.3f})."
    ]


def asking(entry: Entry) -> list[str]:
    """What the way of asking showed: the options' order, and the questions that were lost."""
    task, lines = entry.metrics, []
    if (flips := task.get("order_flips")) is not None:
        lines.append(f"The answer flips with the order of the options on {flips:.0%} of the questions.")
    if "thoughts_cut" in task:
        lines.append(f"{task['thoughts_cut']:,} thought(s) were cut short.")
    if (aside := task.get("set_aside")) is not None:
        lines.append(f"{aside:,} question(s) were set aside, beside the {task['n']:,} in these metrics.")
    return lines


def pairing(report: Content) -> str:
    first = run_label(report, next(iter(report["runs"])))
    if not any(report["paired"].values()):
        return f"No run shares a question with {first}, so nothing is paired."
    return f"Each run less {first}, on the questions that they share, with paired 95% intervals."


def transfer(run: Run) -> list[str]:
    if not (found := run["transfer"]):
        return []
    choice = "these questions cannot tell the two apart"
    if found["per_task_gain_interval"][0] > 0:
        choice = "the second, which `fit` writes, does clearly better"
    elif found["per_task_gain_interval"][1] < 0:
        choice = "the pooled T does better"
    lines = [
        f"NLL is {found['nll_pooled_temperature']:.3f} with one pooled T and "
        f"{found['nll_temperature_per_task']:.3f} with a shrunk T for each task: {choice}."
    ]
    if harmful := found["harmful"]:
        worst = (
            f"the T of {h['fitted_on']} on {h['judged_on']} (NLL {h['nll_change']:+.2f})" for h in harmful
        )
        lines.append(f"T does not carry over. Clearly worse than no scaling: {first_few(worst, 3)}.")
    return lines


def temperatures(entry: Entry) -> list[str]:
    """Which temperature to use for which purpose."""
    task = entry.metrics
    if not task["sampling"]:
        return []
    lines = _which_tau(task, task["sampling"]) + _how_to_use_t(entry)
    if votes := task.get("votes"):
        lines.append(
            f"The real votes were drawn at τ = {votes['sampling_temperature']:g}, so their shares follow τ. "
            "A T fitted on them holds for that τ and that number of votes only."
        )
    return lines + limits_of_grid(entry)


def _which_tau(task: Metrics, sampling: Sampling) -> list[str]:
    if task["verdict"] == Verdict.CHANCE:
        return ["The model is no better than chance here, so no sampling temperature makes it reliable."]
    grid = {row["sampling_temperature"]: row for row in sampling["grid"]}
    # Take the lowest τ whose accuracy is within noise of the best.
    near = max(row["accuracy"] for row in grid.values()) - 0.25 / task["n"] ** 0.5
    single = min(tau for tau in grid if grid[tau]["accuracy"] >= near)
    for_one = (
        f"For the most right answers, pick the option with the highest score ({task['accuracy']:.1%} right). "
        f"If the model must write its answer, {temperature_name(single)} is as good as any "
        f"({grid[single]['accuracy']:.1%}, where τ = 1 gives {grid[1]['accuracy']:.1%})."
    )
    sampled = [tau for tau in grid if tau]
    vote = max(sampled, key=lambda tau: grid[tau]["vote_accuracy"])
    shares = min(sampled, key=lambda tau: grid[tau]["vote_nll"])
    for_votes = (
        f"For a vote of {sampling['votes']} replies, τ = {vote:g} is the most accurate "
        f"({grid[vote]['vote_accuracy']:.1%}), and τ = {shares:g} gives the best confidence (the lowest NLL)."
    )
    if (grid[1]["off_option"] or 0) > 0.5:
        for_votes = (
            "Most replies are not an option word for word, and count as wrong here even if they mean the "
            "right one. With --style letter, a capable model keeps to the options."
        )
    return [for_one, for_votes]


def _how_to_use_t(entry: Entry) -> list[str]:
    if not (scaled := entry.scaled) or not (fitted := scaled.calibration_temperature):
        return scaling(entry)
    effect = (
        f"No answer changes, and ECE goes from {scaled.before['ece']:.3f} to {scaled.after['ece']:.3f} on "
        "questions that the fit never saw."
    )
    if entry.metrics["verdict"] == Verdict.CHANCE:
        effect = FLATTENING
    elif _nll_gain(scaled)[0] <= 0:
        effect += " The gain is within noise, so T = 1 would do too."
    tau = EXAMPLE_SAMPLING_TEMPERATURE
    divisor = f"T = {fitted:.2f}"
    if entry.task is None:
        divisor = f"each task's own T, which `fit` finds around the pooled {fitted:.2f},"
    return [
        f"To correct the confidence, divide the options' log-probabilities by {divisor} before the softmax. "
        f"{effect}",
        f"Some servers have already divided their log-probabilities by τ. Divide those by T/τ instead: "
        f"{fitted / tau:.2f} at τ = {tau}. That holds for options of one token, without top-k or top-p. "
        "`fit` and `predict` do it for you, given --sampling-temperature.",
    ]


def limits_of_grid(entry: Entry) -> list[str]:
    """What the stored values cannot tell about sampling."""
    if not (sampling := entry.metrics["sampling"]):
        return []
    lines, at_t = [], sampling.get("tau_at_t")
    if at_t and all(row["sampling_temperature"] != at_t for row in sampling["grid"]):
        remedy = f" To get it, score again with --sampling-temperatures {at_t:g}."
        lines.append(
            "There is no row for sampling at τ = T, as the run did not store its scores at that τ."
            + (remedy if at_t <= MAX_SAMPLING_TEMPERATURE else "")
        )
    if not sampling["whole_vocabulary"]:
        lines.append(
            "These scores cannot tell how often a reply would be no option, so the table supposes that it "
            "never is. To measure that, score a local causal model with --store-grid."
        )
    return lines


def real_samples(entry: Entry) -> list[str]:
    if not (sampling := entry.metrics["sampling"]) or not (observed := sampling.get("observed")):
        return []
    asked_for = {"top_k": observed["top_k"], "top_p": observed["top_p"]}
    filters = " and ".join(f"{name} = {value}" for name, value in asked_for.items() if value)
    samples, questions = observed["samples"], observed["questions"]
    drawn = f"Observed: {samples} real samples for each of the first {questions} questions."
    return [f"{drawn} They were drawn with {filters}, which the prediction leaves out." if filters else drawn]
