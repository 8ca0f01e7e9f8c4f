"""How much of the work a model could take on, at a promised error."""

import numpy as np

from llmcal.calibration import guarantees
from llmcal.calibration.recipes import Auto, Recipe
from llmcal.calibration.steps import NORMALIZATIONS, apply_all
from llmcal.report.schema import Decision, Share
from llmcal.stats import metrics
from llmcal.stats.batch import Batch

TARGETS = (0.05, 0.1, 0.2)
DELTA = 0.05


def decision(method: Recipe | Auto, batch: Batch, out_of_sample: Batch, asked: int) -> Decision | None:
    """What `fit --max-error` would certify, beside the best threshold in hindsight.

    `asked` counts the questions that were set aside too. None if too few can be held out.
    """
    if method.learns_ranking(batch):
        fitting, held_out = guarantees.split(batch) if guarantees.can_split(batch) else (None, None)
        if not fitting or not held_out or method.obstacle(fitting):
            return None
        recipe = method.choose(fitting) if isinstance(method, Auto) else method
        trial = guarantees.HeldOut(fitting, held_out, recipe, recipe.fit(fitting))
        evidence = [trial.evidence(target) for target in TARGETS]
        ranks, wrong = out_of_sample.confidence, ~out_of_sample.correct
    else:
        fixed = NORMALIZATIONS[method.normalize]
        evidence = [guarantees.raw_evidence(batch, fixed)] * len(TARGETS)
        raw = apply_all(fixed, batch)
        ranks, wrong = raw.log_odds(), ~raw.correct
    scale = len(batch) / asked
    every_share, every_risk = metrics.risk_coverage(ranks, wrong, len(ranks))
    shares: list[Share] = [
        {
            "max_error": target,
            "guaranteed": scale * tested.certify(target, DELTA).answered / tested.n,
            "hindsight": scale * float(np.max(every_share[every_risk <= target], initial=0)),
        }
        for target, tested in zip(TARGETS, evidence, strict=True)
    ]
    coverage, risk = metrics.risk_coverage(ranks, wrong)
    return {
        "curve": {"coverage": (scale * coverage).round(4).tolist(), "risk": risk.round(4).tolist()},
        "shares": shares,
    }
