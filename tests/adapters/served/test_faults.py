"""A bad reply never becomes a number, and whose fault it is decides what happens next."""

import json
from collections import Counter

import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError, LlmcalWarning
from llmcal.adapters import contract
from llmcal.adapters.served.server import Cause
from tests.adapters.served.mock import completion, expected, prompt_of, top_list
from tests.helpers import ROUGH_FIT, STARTER, allowing

pytestmark = [ROUGH_FIT, allowing("the sampling temperature", "set aside")]
WITHHELD = {"choices": [{"message": {"content": None}, "finish_reason": "content_filter"}]}
OF_THE_QUESTION = {
    "filtered in a 200": WITHHELD,
    "refused in a 200": {"choices": [{"message": {"content": None, "refusal": "I cannot"}}]},
    "flagged": (
        403,
        {"error": {"message": "flagged", "metadata": {"flagged_input": "my credit balance is"}}},
    ),
    "in unknown words": (403, "Blocked by rule 7"),
    "a crash": (500, "broken"),
    "a hang-up": "die",
    "no choices": {"choices": []},
    "no log-probabilities": {"choices": [{"message": {"content": ""}}]},
}
OF_THE_MOMENT = [
    {"error": {"code": 429, "message": "Rate limited"}},
    {"error": {"code": "server_error"}},
    {"choices": [{"message": {"content": "A"}, "finish_reason": "error"}]},
]
OF_THE_ACCOUNT = {
    "Key limit exceeded": 403,
    "Your credit balance is too low": 400,
    "insufficient_quota": 429,
    "Add more credits": 402,
    "This workspace is frozen": 400,
}


def is_about(body, *rows):
    return any(STARTER[row]["question"] in prompt_of(body) for row in rows)


def voting(body):
    return completion(body, text="BCD"[body["seed"] % 3])


@pytest.mark.parametrize("fault", OF_THE_QUESTION)
def test_no_single_question_stops_a_run_and_a_resume_asks_it_again(server, tmp_path, fault):
    server.answer = lambda body: OF_THE_QUESTION[fault] if is_about(body, 2) else None
    options = {"chat": True, "limit": 4, "retries": 0, "out": tmp_path}
    assert server.score(**options).answered.tolist() == [True, True, False, True]
    server.reset()
    server.score(**options)
    assert len(server.asked) == 1
    assert llmcal.load_scores(tmp_path).answered.all()


def test_the_server_s_words_reach_the_report_but_not_an_answer(server):
    calibrator = llmcal.fit(server.score())
    server.answer = lambda body: (400, "filtered at internal.host") if is_about(body, 2) else None
    assert "internal.host" in llmcal.evaluate(server.score())["pooled"]["warnings"][0]
    predictor = llmcal.Predictor(calibrator, base_url=server.url)
    (answer,) = predictor.ask_many([(STARTER[2]["question"], STARTER[2]["choices"])])
    assert answer.problem == Cause.FILTERED.value


@pytest.mark.parametrize("error", OF_THE_MOMENT)
def test_an_error_inside_a_200_is_retried_and_is_never_a_vote(server, error):
    options = {"chat": True, "confidence": "votes", "votes": 3, "limit": 2}
    server.answer = lambda body: error if len(server.asked) == 2 else voting(body)
    votes = server.score(**options).features["votes"]
    assert (votes.sum(), votes[:, 0].sum(), len(server.asked)) == (6, 0, 7)
    server.answer = lambda body: error if len(server.asked) > 7 else voting(body)
    with pytest.raises(contract.Unavailable):
        server.score(**options, retries=0)


@pytest.mark.parametrize("words", OF_THE_ACCOUNT)
def test_a_spent_account_stops_the_run_and_marks_nothing(server, tmp_path, words):
    server.answer = lambda _: (OF_THE_ACCOUNT[words], words) if len(server.asked) > 10 else None
    with pytest.raises(LlmcalError, match=words) as raised:
        server.score(out=tmp_path)
    assert isinstance(raised.value, contract.AccountError)
    server.reset()
    scores = server.score(out=tmp_path)
    np.testing.assert_allclose(scores.logprobs, expected(scores))
    assert len(server.asked) == 2


@pytest.mark.parametrize("confidence", ["logits", "logits,votes"])
def test_a_resumed_run_through_every_fault_equals_a_clean_one_and_pays_once(server, tmp_path, confidence):
    options = {"chat": True, "limit": 30, "confidence": confidence, "votes": 2 if "," in confidence else None}
    filtered, paid, credit = [3, 17, 25], Counter(), [20]

    def sound(body):
        return voting(body) if "seed" in body and not body.get("logprobs") else None

    def faulty(body):
        if "at random" in prompt_of(body):
            return None
        if sum(paid.values()) >= credit[0]:
            return 403, {"error": {"code": 403, "message": "Key limit exceeded"}}
        if len(server.asked) % 7 == 0:
            return OF_THE_MOMENT[len(server.asked) % 3]
        # With votes, the filter strikes only after the question's logits are paid for.
        if is_about(body, *filtered) and (sound(body) or not options["votes"]):
            return WITHHELD
        paid[json.dumps(body)] += 1
        return sound(body)

    server.answer = sound
    clean = server.score(**options).take(~np.isin(np.arange(30), filtered))
    server.answer = faulty
    with pytest.raises(contract.AccountError):
        server.score(**options, out=tmp_path)
    credit[0] = 1000
    for _ in range(2):
        server.score(**options, out=tmp_path)
    figures, wanted = (llmcal.evaluate(source)["pooled"] for source in (tmp_path, clean))
    assert figures["set_aside_ids"] == list(map(str, filtered))
    for name in ("n", "accuracy", "before", "calibration_temperature"):
        assert figures[name] == wanted[name]
    assert set(paid.values()) == {1}


def test_a_resume_gets_past_more_filtered_questions_than_one_run_takes(server, tmp_path):
    server.answer = lambda body: WITHHELD if is_about(body, *range(0, 48, 3)) else None
    with pytest.raises(LlmcalError):
        server.score(chat=True, limit=48, out=tmp_path)
    for _ in range(2):
        assert server.score(chat=True, limit=48, out=tmp_path).answered.sum() == 32


@pytest.mark.parametrize(
    "words",
    [
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 512",
        "The decoder prompt (length 600) is longer than the maximum model length of 512",
        "request (631 tokens) exceeds the available context size (512 tokens)",
    ],
)
def test_shots_are_dropped_from_a_prompt_that_is_too_long(server, words):
    server.answer = lambda body: (400, words) if len(body["messages"]) > 3 else None
    assert server.score(chat=True, shots=3, limit=2).features["shots_dropped"].tolist() == [2, 2]
    server.answer = lambda body: (400, words) if len(body["messages"]) > 3 else completion(body, text="A")
    votes = server.score(chat=True, shots=3, limit=2, confidence="votes", votes=2)
    assert votes.features["shots_dropped"].tolist() == [2, 2]


@pytest.mark.parametrize("is_ollama", [False, True])
def test_a_prompt_that_is_cut_in_silence_is_set_aside(server, is_ollama):
    """Ollama's own API shows it even where the count of tokens is plausible."""

    def answer(body):
        is_long = "Read" in prompt_of(body) and is_about(body, 1)
        if body.get("truncate") is False:
            return (400, {"error": "the input length exceeds the context length"}) if is_long else {}
        usage = {"prompt_tokens": 256 if is_long and not is_ollama else 500}
        origin = {"system_fingerprint": "fp_ollama" if is_ollama else None}
        return completion(body, top_list(body)) | origin | {"usage": usage}

    server.answer = answer
    scores = server.score(chat=True, limit=3, instruction="Read " * 300)
    assert scores.features["set_aside"].tolist() == [None, Cause.TOO_LONG.value, None]


def test_a_reply_without_any_option_is_not_the_first_option(server, tmp_path):
    def answer(body):
        if is_about(body, *range(0, 45, 3)):
            return completion(body, {"**": -0.01, "The": -5.0})
        rights = [row["answer"] for row in STARTER if row["question"] in prompt_of(body)]
        return (
            completion(body, {"**": -0.1, rights[0]: -3.0}) if rights else None
        )  # the option is listed last

    server.answer = answer
    for _ in range(2):
        figures = llmcal.evaluate(server.score(chat=True, limit=45, out=tmp_path))["pooled"]
        assert (figures["n"], figures["set_aside"], figures["accuracy"]) == (30, 15, 1)
    assert len(server.asked) == 45


def test_replies_that_mostly_lack_an_option_are_pointed_out_at_once(server):
    server.answer = lambda body: completion(body, {"**": -0.01, "The": -5.0})
    with pytest.warns(LlmcalWarning, match="first 12 replies"):
        server.score(chat=True)


@pytest.mark.parametrize("wrongly", [np.exp, lambda value: value / np.log(10)])
def test_values_that_are_no_log_probabilities_are_refused_before_any_question(server, wrongly):
    server.answer = lambda body: completion(body, {t: wrongly(v) for t, v in top_list(body).items()})
    with pytest.raises(contract.ServerError):
        server.score()
    assert not server.asked


def test_a_floor_is_a_bound(server):
    server.answer = lambda body: completion(body, {" A": -100.0, " B": -0.1, " C": -3.0, " D": -100.0})
    assert server.score(limit=2).features["bounded"].tolist() == [[True, False, False, True]] * 2


def test_thinking_has_a_dialect_of_its_own(server):
    def answer(body):
        if body.get("reasoning_effort") == "none":
            return None
        if "temperature" in body or body.get("logprobs"):
            return 400, f"Unsupported parameter: '{'logprobs' if body.get('logprobs') else 'temperature'}'"
        return completion(body, text="B", reasoning="Let me see")

    server.answer = answer
    options = {"chat": True, "think": 50, "limit": 3}
    assert server.score(**options).answered.all()
    assert [body.get("temperature") for body in server.asked] == [None] * 3 + [1] * 3
    with pytest.raises(LlmcalError, match="sampling_temperature"):
        server.score(**options, confidence="logits,votes", sampling_temperature=0.7)


@pytest.mark.parametrize("field", ["seed", "stop"])
def test_a_field_that_only_votes_have_is_probed_too(server, field):
    refusal = 400, [{"error": {"message": f'Unknown name "{field}": Cannot find field.'}}]
    server.answer = lambda body: refusal if field in body else completion(body, top_list(body), " B")
    scores = server.score(confidence="logits,votes", votes=2, limit=2)
    assert scores.features["votes"].tolist() == [[0, 2, 0, 0]] * 2
