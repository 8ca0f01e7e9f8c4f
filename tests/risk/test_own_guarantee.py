"""A kind of guarantee that llmcal does not know, and the case where none can be certified."""

import json

import numpy as np
import pytest
from scipy.stats import binom

import llmcal
from llmcal import LlmcalError, LlmcalWarning, Scores
from tests.helpers import allowing, planted_scores

pytestmark = allowing("holds overall")


class MissedFraud(llmcal.Guarantee):
    name, subject = "missed fraud", "frauds that are answered as something else"

    def over(self, rows):
        return rows.truth == "fraud"

    def loss(self, rows):
        return rows.answered & (rows.answer != "fraud")


def payments(n, seed, fraud_at=1.0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(["routine", "fraud"], n, p=[0.9, 0.1])
    log_odds = rng.normal(np.where(labels == "fraud", fraud_at, -3), 1.5)
    return Scores.from_logits(log_odds, labels, option_names=["routine", "fraud"])


def missed(calibrator, scores):
    answers = calibrator.predict(scores)
    return (~answers.abstain & (answers.answers == 0))[scores.labels == 1]


def test_fit_certifies_it_a_file_stores_it_and_check_tests_it(tmp_path):
    llmcal.fit(own := payments(2000, 0), guarantees=[MissedFraud(0.1)], out=tmp_path / "c.json")
    calibrator = llmcal.load_calibrator(tmp_path / "c.json")
    assert calibrator.fits[0].guarantees == [MissedFraud(0.1)]
    lost = missed(calibrator, own)
    assert binom.cdf(lost.sum(), len(lost), 0.1) <= 0.05 < binom.cdf(lost.sum() + 1, len(lost), 0.1)
    for new, verdict in ((payments(8000, 1), "holds"), (payments(8000, 1, fraud_at=-1), "broken")):
        found = llmcal.check(calibrator, new)
        test = found["tests"][0]
        assert (found["verdict"], test["name"], test["value"]) == (
            verdict,
            "missed fraud",
            missed(calibrator, new).mean(),
        )


@allowing("abstains on everything")
def test_it_holds_together_with_the_error():
    new, misses = payments(20_000, 0), []
    for seed in range(1, 31):
        calibrator = llmcal.fit(payments(1000, seed), max_error=0.03, guarantees=[MissedFraud(0.1)])
        answers = calibrator.predict(new)
        wrong = (answers.answers != new.labels)[~answers.abstain]
        misses.append(
            (wrong.sum() > 0.03 * len(wrong) or missed(calibrator, new).mean() > 0.1, len(wrong) / len(new))
        )
    missed_share, answered = np.mean(misses, axis=0)
    assert missed_share <= 0.1 and answered > 0.5


def test_a_kind_that_is_not_imported_or_has_no_labels_to_go_by_is_refused(tmp_path):
    llmcal.fit(payments(2000, 0), guarantees=[MissedFraud(0.1)], out=(path := tmp_path / "c.json"))
    path.write_text(path.read_text().replace("missed fraud", "unheard of"))
    with pytest.raises(LlmcalError, match="unheard of"):
        llmcal.load_calibrator(path)
    with pytest.raises(LlmcalError, match="label"):
        llmcal.fit(Scores.from_confidence([0.9] * 99, [1] * 99), guarantees=[MissedFraud(0.1)])


def test_a_calibrator_that_answers_nothing_replaces_none(cli, tmp_path):
    planted_scores(1000, spread=4).save(run := tmp_path / "run.parquet")
    cli("fit", run, "--max-error", 0.2, "--out", path := tmp_path / "c.json")
    working = path.read_bytes()
    assert json.loads(working)["pooled"]["abstention"]["answered"]
    assert "--max-error" in cli("fit", run, "--max-error", 0.001, "--out", path, status=3).err
    cli("fit", run, "--max-error", 0.001, "--out", tmp_path / "new.json", status=3)
    with pytest.warns(LlmcalWarning):
        returned = llmcal.fit(run, max_error=0.001, out=path)
    assert "answers nothing" in str(returned) and returned.predict(planted_scores(50)).abstain.all()
    assert path.read_bytes() == working and not (tmp_path / "new.json").exists()


class Abstentions(llmcal.Guarantee):
    name, subject = "abstentions", "questions that get no answer"

    def over(self, rows):
        return np.ones(len(rows.answered), bool)

    def loss(self, rows):
        return ~rows.answered


@allowing("abstains on everything")
@pytest.mark.parametrize("max_error", [None, 0.05])
def test_no_labels_are_asked_for_where_no_number_of_them_would_do(max_error):
    calibrator = llmcal.fit(payments(2000, 0), max_error=max_error, guarantees=[Abstentions(0.1)])
    assert calibrator.answers_nothing and calibrator.fits[0].abstention.questions_needed is None
    with pytest.warns(LlmcalWarning, match="answers nothing"):
        found = llmcal.check(calibrator, payments(2000, 1))
    assert found["verdict"] == "holds" and "guarantee" not in repr(found)


def test_zeros_and_ones_serve_as_a_mask_and_a_fraction_or_a_missing_subject_is_refused():
    class InNumbers(MissedFraud):
        weight = 1

        def over(self, rows):
            return super().over(rows).astype(int)

        def loss(self, rows):
            return super().loss(rows) * self.weight

    class Nameless(llmcal.Guarantee):
        over, loss = MissedFraud.over, MissedFraud.loss

    own = payments(2000, 0)
    first, second = (llmcal.fit(own, guarantees=[kind(0.1)]).fits[0] for kind in (InNumbers, MissedFraud))
    assert first.abstention.threshold == second.abstention.threshold is not None
    InNumbers.weight = 0.5
    for kind, cause in ((InNumbers, "true or false"), (Nameless, "subject")):
        with pytest.raises(LlmcalError, match=cause):
            llmcal.fit(own, guarantees=[kind(0.1)])
