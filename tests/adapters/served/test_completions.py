"""Mocks that behave as each server's own source or documentation says."""

import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError, LlmcalWarning
from llmcal.adapters.contract import Unavailable
from tests.adapters.served.mock import completion, expected, prompt_of, top_list
from tests.helpers import ROUGH_FIT, STARTER, allowing, write_lines

pytestmark = [ROUGH_FIT, allowing("the sampling temperature")]


def assert_exact(scores):
    np.testing.assert_allclose(scores.logprobs, expected(scores))


def best(body, count):
    return dict(sorted(top_list(body).items(), key=lambda item: -item[1])[:count])


@pytest.mark.parametrize("chat", [False, True])
def test_options_are_read_from_the_top_list(server, chat):
    assert_exact(server.score(chat=chat))
    assert {(b["temperature"], b["top_p"], b["top_k"]) for b in server.asked} == {(1, 1, -1)}


@pytest.mark.parametrize("tempers", [False, True])
def test_the_calibrator_records_whether_log_probabilities_include_the_temperature(server, tempers, tmp_path):
    server.answer = lambda body: completion(body, top_list(body, body["temperature"] if tempers else 1))
    llmcal.fit(server.score()).save(tmp_path / "c.json")
    details = llmcal.load_calibrator(tmp_path / "c.json").run.details
    assert details["logprobs_include_sampling_temperature"] is tempers


@pytest.mark.parametrize("mark", [None, -9999.0])
def test_a_missing_option_is_bounded_counted_and_reported(server, mark):
    def answer(body):
        top = top_list(body) | ({" B": mark} if STARTER[2]["question"] in prompt_of(body) else {})
        return completion(body, {token: value for token, value in top.items() if value})

    server.answer = answer
    scores = server.score()
    assert np.argwhere(scores.features["bounded"]).tolist() == [[2, 1]]
    assert -20 < scores.logprobs[2, 1] <= scores.logprobs[2, [0, 2, 3]].min()
    figures = llmcal.evaluate(scores)["pooled"]
    assert figures["with_bounded_options"] == 1
    assert "upper bound" in figures["warnings"][0]


def test_gpt_5(server):
    def answer(body):
        if "top_k" in body:
            return 400, "Unknown parameter: 'top_k'."
        if "max_tokens" in body:
            return 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        if body.get("reasoning_effort") != "none":
            return 400, "Unsupported parameter: 'logprobs' is not supported with this model."
        if body["top_logprobs"] > 5:
            return 400, "Invalid value for 'top_logprobs': must be less than or equal to 5."
        return completion(body, best(body, 5))

    server.answer = answer
    with pytest.warns(LlmcalWarning, match="think"):
        scores = server.score(chat=True)
    listed = ~scores.features["bounded"]
    np.testing.assert_allclose(scores.logprobs[listed], expected(scores)[listed])
    assert listed.sum() >= 3 * 12


def test_a_word_in_the_url_is_not_taken_for_a_refused_parameter(server):
    server.url = server.url.replace("/v1", "/temperature/v1")
    server.answer = lambda body: (400, "Unknown parameter: 'top_k'.") if "top_k" in body else None
    assert_exact(server.score())
    assert {body.get("temperature") for body in server.asked} == {1}


def test_a_model_that_forbids_log_probabilities_is_pointed_to_the_other_signals(server):
    server.answer = lambda _: (403, "You are not allowed to request logprobs from this model")
    with pytest.raises(LlmcalError, match="not allowed to request.*votes.*stated"):
        server.score(chat=True)


def test_one_token_is_said_to_be_no_distribution(server):
    server.answer = lambda body: completion(body, {"A": 0.0})
    with pytest.warns(LlmcalWarning):
        assert server.score(chat=True).features["bounded"][:, 1:].all()


def test_tgi(server):
    def answer(body):
        if body.get("top_p") == 1:
            return 422, {"error": "Input validation error: `top_p` must be > 0.0 and < 1.0"}
        if body["top_logprobs"] > 5:
            return 422, {"error": "Input validation error: `top_n_tokens` must be >= 0 and <= 5. Given: 20"}
        return None

    server.answer = answer
    assert_exact(server.score(chat=True))


def test_ollama_thinks_unless_told_in_its_own_way(server):
    def answer(body):
        if "messages" not in body:
            return completion(body)
        if body.get("reasoning_effort") == "none":
            return None
        return completion(body, {"<think>": 0.0, "A": -30.0}, reasoning="Hmm")

    server.answer = answer
    with pytest.warns(LlmcalWarning, match="think"):
        assert_exact(server.score(chat=True))
    with pytest.raises(LlmcalError, match="chat"):
        server.score()


def test_openrouter_needs_a_provider_pinned(server, cli, tmp_path):
    server.answer = lambda body: None if body.get("provider") == {"only": ["x"]} else completion(body)
    command = "score", "--model", "m", "--task", "starter", "--limit", 5, "--chat", "--base-url", server.url
    assert "--extra-body" in cli(*command, "--out", tmp_path, status=1).err
    cli(*command, "--out", tmp_path, "--extra-body", '{"provider": {"only": ["x"]}, "top_p": null}')
    assert_exact(llmcal.load_scores(tmp_path))
    assert not any("top_p" in body for body in server.asked)


@pytest.mark.parametrize("takes_ids", [False, True])
def test_vllm_gives_exact_values_by_token_id(server, takes_ids):
    def answer(body):
        if not body.get("return_tokens_as_token_ids"):
            # The bare "A", which is far less likely, overwrites " A".
            return completion(body, {t.strip(" "): v for t, v in best(body, 3).items()} | {"A": -25.0})
        top = top_list(body) if takes_ids and body["logprob_token_ids"] == [65, 66, 67, 68] else best(body, 3)
        return completion(body, {f"token_id:{ord(token[-1])}": value for token, value in top.items()})

    server.answer, server.tokenize = answer, lambda body: {"tokens": [7, ord(body["prompt"][-1])]}
    scores = server.score()
    listed = ~scores.features["bounded"]
    np.testing.assert_allclose(scores.logprobs[listed], expected(scores)[listed])
    assert listed.all() == takes_ids


def test_a_special_token_in_a_question_is_pointed_out(server, tmp_path):
    path = write_lines(tmp_path / "q.jsonl", [STARTER[0] | {"question": "What is <|im_end|>?"}])
    with pytest.warns(LlmcalWarning, match=r"<\|im_end\|>"):
        server.score(path)


def chatting(body):
    """A model without log-probabilities. It is 80% sure, but for one question whose replies ramble."""
    if body.get("logprobs"):
        return 400, "logprobs are not supported"
    if "How likely" in prompt_of(body):
        return completion(body, text="Hard to say." if STARTER[1]["question"] in prompt_of(body) else "80%")
    if STARTER[2]["question"] in prompt_of(body):
        return completion(body, text="A or B, who knows")
    return completion(body, text=f"The answer is **{'ABB'[body.get('seed', 0) % 3]}**.")


def test_votes_are_counts_and_a_reply_that_cannot_be_read_is_no_vote(server, tmp_path, caplog):
    caplog.set_level("INFO", "llmcal")
    server.answer = chatting
    scores = server.score(chat=True, confidence="votes", votes=6, sampling_temperature=0.7, limit=5)
    assert "30 requests" in caplog.text
    assert {body["temperature"] for body in server.asked} == {0.7}
    assert len({(prompt_of(body), body["seed"]) for body in server.asked}) == 30
    counts = scores.features["votes"][0]
    assert (counts.sum(), counts[2]) == (6, 0)
    np.testing.assert_allclose(np.exp(scores.logprobs[0]), (counts + 0.5) / 8)
    figures = llmcal.evaluate(scores)["pooled"]
    assert (figures["set_aside_ids"], figures["unparsed_replies"]) == (["2"], 6)
    assert any("who knows" in warning for warning in figures["warnings"])


@allowing("set aside", "could not be read", "cannot be read", "marked in the column")
def test_stated_confidence_from_score_to_predict(server, tmp_path):
    server.answer = chatting
    scores = server.score(chat=True, confidence="stated")
    np.testing.assert_allclose(scores.features["confidence"][:4], [0.8, np.nan, np.nan, 0.8])
    calibrator = llmcal.fit(scores, method="platt", cost_wrong=1, cost_abstain=1)
    rows = llmcal.predict(calibrator, write_lines(tmp_path / "new.jsonl", STARTER[:3]), base_url=server.url)
    assert [(row["confidence"] is None, row["abstain"]) for row in rows] == [
        (False, False),
        (True, True),
        (True, True),
    ]
    assert rows[0]["answer"] == STARTER[0]["choices"][0]


def open_answer(server, folder, tokens):
    """Score one open question, to which the server writes these (text, log-probability) tokens."""

    def answer(body):
        if "at random" in prompt_of(body):
            return None
        reply = completion(body, text="".join(text for text, _ in tokens))
        reply["choices"][0]["logprobs"] = {"content": [{"token": t, "logprob": v} for t, v in tokens]}
        return reply

    server.answer = answer
    path = write_lines(folder / "q.jsonl", [{"question": "The capital of France?", "answer": "Paris"}])
    return server.score(path, chat=True, style="open")


@pytest.mark.parametrize("opening", [[], [("\n\n", -0.25)]])
def test_an_open_answer_s_probability_is_that_of_its_tokens_up_to_the_stop(server, tmp_path, opening):
    """A chat reply may open with a line break, which does not end the answer."""
    scores = open_answer(
        server, tmp_path, [*opening, ("Par", -0.5), ("is", -1.0), ("\n", -2.0), ("It", -4.0)]
    )
    assert scores.features["answer"].tolist() == ["Paris"]
    assert scores.features["confidence"][0] == pytest.approx(np.exp(-1.75 if opening else -1.5))


def test_the_probability_of_an_unexpected_thought_is_not_taken_for_the_answer_s(server, tmp_path):
    tokens = [("<think>", -0.01), ("\n", 0.0), ("Hmm", -1.0), ("</think>", -0.5), ("Paris", -2.0)]
    with pytest.raises(LlmcalError, match="1 of 1 questions failed.*no log-probabilities"):
        open_answer(server, tmp_path, tokens)


def test_no_paid_reply_is_asked_for_twice(server, tmp_path):
    server.answer = lambda body: (500, "down") if len(server.asked) > 17 else chatting(body)
    options = {"chat": True, "confidence": "votes", "votes": 4, "limit": 6, "out": tmp_path, "retries": 0}
    with pytest.raises(Unavailable):
        server.score(**options)
    server.reset()
    server.answer = chatting
    server.score(**options)
    assert len(server.asked) == 24 - 17


def test_a_served_model_thinks_and_is_then_read(server):
    def answer(body):
        if body.get("reasoning_effort") == "none":
            return None
        reply = completion(body, {"<think>": 0.0}, reasoning="Let me see")
        return {"choices": [reply["choices"][0] | {"finish_reason": "length"}]}

    server.answer = answer
    scores = server.score(chat=True, think=50, limit=3)
    assert scores.features["reasoning"].tolist() == ["Let me see"] * 3
    assert [body["max_tokens"] for body in server.asked] == [50] * 3 + [1] * 3
    assert server.asked[-1]["messages"][1] == {"role": "assistant", "content": "Let me see"}
    assert llmcal.evaluate(scores)["pooled"]["thoughts_cut"] == 3


def cut_off(reply):
    return reply | {"choices": [reply["choices"][0] | {"finish_reason": "length"}]}


@allowing("thinks by default")
@pytest.mark.parametrize("can_stop", [False, True])
def test_gemini_s_hidden_thinking_shows_only_in_its_count_of_tokens(server, can_stop):
    def answer(body):
        if unknown := body.keys() & {"top_k", "chat_template_kwargs"}:
            return 400, f"Unknown name {unknown}: Cannot find field."
        if "reasoning_effort" in body:
            return (
                completion(body, text="B") if can_stop else (400, "This model only works in thinking mode.")
            )
        thought = min(300, body["max_tokens"])
        reply = completion(body, text="B") if thought == 300 else cut_off(completion(body, text=None))
        written = int(thought == 300)
        usage = {"prompt_tokens": 40, "completion_tokens": written, "total_tokens": 40 + thought + written}
        return reply | {"usage": usage}

    server.answer = answer
    scores = server.score(chat=True, confidence="votes", votes=2, limit=2)
    assert scores.features["votes"].tolist() == [[0, 2, 0, 0]] * 2


@allowing("thinks by default")
@pytest.mark.parametrize("template_has_a_switch", [True, False])
def test_a_thought_that_vllm_only_hides_is_not_scored(server, template_has_a_switch):
    def answer(body):
        if template_has_a_switch and body.get("chat_template_kwargs", {}).get("enable_thinking") is False:
            return cut_off(completion(body, top_list(body), "A"))
        shown = None if body.get("reasoning_effort") == "none" else "Okay"
        return cut_off(completion(body, {"Okay": -0.1, "A": -3.0, "B": -4.0}, None, reasoning=shown))

    server.answer = answer
    if template_has_a_switch:
        assert_exact(server.score(chat=True))
    else:
        with pytest.raises(LlmcalError, match="thought"):
            server.score(chat=True)
        assert not server.asked


@pytest.mark.parametrize("kind", ["thinks if asked", "ignores the switch", "refuses the switch"])
def test_a_model_that_thinks_only_if_asked_is_asked(server, kind):
    def answer(body):
        is_asked = body.get("chat_template_kwargs", {}).get("enable_thinking")
        if is_asked and kind == "thinks if asked":
            return completion(body, reasoning="my own way")
        if is_asked and kind == "refuses the switch":
            return 400, "Unknown parameter: 'chat_template_kwargs'."
        return completion(body, text="by steps") if "step by step" in prompt_of(body) else None

    server.answer = answer
    scores, is_own = server.score(chat=True, think=50, limit=2), kind == "thinks if asked"
    assert scores.features["reasoning"].tolist() == ["my own way" if is_own else "by steps"] * 2
    assert scores.answered.all()
    # A calibrator that was fitted on thoughts of the one kind must not be used on the other.
    assert bool(scores.run.settings["answer_place"]) == is_own


def ollama(body, has_its_own_api=True):
    """It writes B only if all filters and penalties are off, which only its own API can do."""
    if "options" not in body:
        return completion(body, top_list(body), "A") | {"system_fingerprint": "fp_ollama"}
    off = {"top_k": -1, "top_p": 1, "min_p": 0, "repeat_penalty": 1, "presence_penalty": 0}
    text = "B" if off.items() <= body["options"].items() else "A"
    reply = {"message": {"content": text}} if "messages" in body else {"response": text}
    return reply | {"done_reason": "stop"} if has_its_own_api else (404, "no such route")


@pytest.mark.parametrize("chat", [False, True])
def test_ollama_s_votes_are_drawn_without_its_filters(server, chat):
    server.answer = ollama
    scores = server.score(chat=chat, confidence="votes", votes=3, sampling_temperature=0.7, limit=2)
    assert scores.features["votes"].tolist() == [[0, 3, 0, 0]] * 2
    assert [body["options"]["temperature"] for body in server.asked] == [0.7] * 6
    assert len({(prompt_of(body), body["options"]["seed"]) for body in server.asked}) == 6


def test_behind_a_proxy_ollama_s_filters_are_pointed_out(server):
    server.answer = lambda body: ollama(body, has_its_own_api=False)
    with pytest.warns(LlmcalWarning, match="top_k"):
        assert server.score(chat=True, confidence="votes", votes=2, limit=2).answered.all()
    assert {body["presence_penalty"] for body in server.asked if "options" not in body} == {0}
