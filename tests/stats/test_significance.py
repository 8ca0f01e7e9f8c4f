import numpy as np
import pytest

from llmcal.stats import significance


def test_discoveries_are_benjamini_and_hochberg_s():
    # The thresholds at 0.05 are 0.01, 0.02, 0.03, 0.04 and 0.05. Bonferroni's would keep only the first.
    p_values = np.array([0.029, 0.009, 0.5, 0.025, 0.045])
    assert significance.discoveries(p_values, 0.05).tolist() == [True, True, False, True, False]


def test_the_binomial_tails():
    assert significance.p_count(9, 10, 0.5, "greater") == pytest.approx(11 / 1024)
    assert significance.p_count(1, 10, 0.5, "less") == pytest.approx(11 / 1024)
