import numpy as np
import pytest

from llmcal.record.top_lists import Unread, read_options


def read(names, probabilities):
    return read_options(names, {token: np.log(p) for token, p in probabilities.items()})


@pytest.mark.parametrize(
    ("names", "top", "wanted"),
    [
        (["m", "M"], {"M": 0.7, "m": 0.2}, [0.2, 0.7]),
        (["US", "us"], {"us": 0.7, "US": 0.2}, [0.2, 0.7]),
        (["yes", "no"], {"Yes": 0.5, " yes": 0.2, "no": 0.1}, [0.7, 0.1]),
        (["no", "none"], {"no": 0.7, "none": 0.2}, [0.7, 0.2]),
        (["Urgent", "Invoice"], {"U": 0.6, "I": 0.2, "Inv": 0.1}, [0.6, 0.1]),
    ],
)
def test_a_token_counts_for_the_option_that_it_spells_or_starts(names, top, wanted):
    logprobs, bounded = read(names, top)
    np.testing.assert_allclose(np.exp(logprobs), wanted)
    assert not bounded.any()


def test_a_shared_or_missing_token_gives_a_bound():
    logprobs, bounded = read(["card_lost", "card_late", "refund", "other"], {"ref": 0.8, "card": 0.15})
    np.testing.assert_allclose(np.exp(logprobs), [0.15, 0.15, 0.8, 0.05], rtol=1e-5)
    assert bounded.tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("names", "top", "reason"),
    [
        ("AB", {"**": -0.1, "a": -3.0}, Unread.NO_OPTION),
        ("AB", {"**": 0.0, "A": -100.0, "B": -9999.0}, Unread.NO_OPTION),
        ("AB", {}, Unread.NO_OPTION),
        ("AB", {"A": 0.9, "B": 0.1}, Unread.NOT_LOGPROBS),
        ("AB", {"A": np.log10(0.9), "B": np.log10(0.1)}, Unread.NOT_LOGPROBS),
        (["card_lost", "card_late", "other"], {"card": -0.1, "other": -3.0}, Unread.SHARED_TOKEN),
        (["spam", "spam ad"], {"spam": -0.1}, Unread.SHARED_TOKEN),
    ],
)
def test_what_is_no_distribution_over_the_options_says_why(names, top, reason):
    assert read_options(names, top) is reason
