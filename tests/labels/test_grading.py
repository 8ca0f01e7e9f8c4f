import pytest

from llmcal.labels.grading import is_accepted


@pytest.mark.parametrize(
    ("answer", "accepted", "right"),
    [
        ("The Beatles.", "beatles", True),
        ("São Paulo", "sao paulo", True),
        ("1,000.0", "1000", True),
        ("$5", "5.00", True),
        ("1.5", "15", False),
        ("-3", "3", False),
        ("1.5 kg", "15 kg", False),
        ("A", "the", False),
        ("Paris, Texas", "Paris", False),
    ],
)
def test_a_match_is_of_words_or_of_a_number_s_value(answer, accepted, right):
    assert is_accepted(answer, ["something else", accepted], "match") is right


def test_the_harness_s_two_gradings_differ_in_articles():
    assert not is_accepted("The Moon!", ["moon"], "exact")
    assert is_accepted("The Moon!", ["moon"], "exact_without_articles")
