"""What a local model writes, against transformers' `generate` and plain forward passes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import llmcal
from llmcal.adapters.contract import Writing
from llmcal.adapters.hf.loading import open_local
from llmcal.record.prompts import Request
from tests.adapters.hf.families import COPYING, SEQ2SEQ, TOKENS
from tests.helpers import (
    RANDOM_MODEL,
    STARTER,
    allowing,
    forward_logprob,
    tiny_model,
    tiny_tokenizer,
    write_csv,
)

pytestmark = RANDOM_MODEL
MODELS = {"llama": {}, "gpt2": {}, "lfm2": COPYING["lfm2"], "t5": {"sizes": TOKENS, **SEQ2SEQ["t5"]}}


@pytest.mark.parametrize("kind", MODELS)
def test_batched_greedy_answers_are_those_of_generate(kind):
    model, tokenizer = tiny_model(kind, **MODELS[kind]), tiny_tokenizer()
    prompts = [row["question"] for row in STARTER[:20]]
    writings = [Writing(Request((prompt,), ()), 9, ("a",), wants_logprob=True) for prompt in prompts]
    written = dict(open_local(model, tokenizer).write(writings))
    for place, prompt in enumerate(prompts):
        context = tokenizer.encode(prompt)
        whole = model.generate(torch.tensor([context]), max_new_tokens=9, do_sample=False)[0].tolist()
        new = [token for token in whole[1 if kind == "t5" else len(context) :] if token != 2]
        text = tokenizer.decode(new, skip_special_tokens=True)
        assert written[place].text == text.partition("a")[0]
        if written[place].cut and "\ufffd" not in text:
            assert written[place].logprob == pytest.approx(forward_logprob(model, context, new), abs=1e-3)


def test_votes_agree_with_the_exact_probabilities_and_follow_their_seed(smol):
    options = {"task": "starter", "confidence": "logits,votes", "votes": 400, "sampling_temperature": 0.7}
    scores = llmcal.score(smol, limit=4, **options)
    again, other = (llmcal.score(smol, limit=1, seed=seed, **options) for seed in (0, 1))
    exact = np.exp(scores.complete_grid()[0.7])
    error = np.sqrt(exact * (1 - exact) / 400)
    assert (np.abs(scores.features["votes"] / 400 - exact) <= 4 * error + 0.003).all()
    assert scores.features["replies"][0] == again.features["replies"][0] != other.features["replies"][0]
    right = llmcal.compare(scores)["pooled"]["votes"]["right"]
    assert right["observed"] == pytest.approx(right["predicted"], abs=0.04)


def test_every_token_of_a_last_character_counts_in_the_answer_s_probability():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    context, answer = tokenizer.encode("Why?"), tokenizer.encode("é", add_special_tokens=False)
    steps = iter(answer)

    def favour(_, __, logits):
        logits[0, -1, next(steps)] = logits[0, -1].max() + 0.1

    with model.lm_head.register_forward_hook(favour):
        writing = Writing(Request(("Why?",), ()), 2, wants_logprob=True)
        ((_, written),) = open_local(model, tokenizer).write([writing])
        steps = iter(answer)
        whole = sum(forward_logprob(model, context + answer[:at], [answer[at]]) for at in range(2))
    assert (written.text, len(answer)) == ("é", 2)
    assert written.logprob == pytest.approx(whole, abs=1e-3)


@pytest.mark.parametrize(("sampling_temperature", "length"), [(0.0, 3), (5.0, 3), (5.0, 1)])
def test_a_reply_s_log_probability_is_that_of_its_own_tokens(sampling_temperature, length):
    """That holds for a sample too, and beside a writing that wants no log-probability."""
    model, tokenizer = tiny_model(), tiny_tokenizer()
    model.lm_head = torch.nn.Linear(model.lm_head.in_features, model.lm_head.out_features)
    # It writes only these, so that its text gives back its tokens.
    model.lm_head.bias.data[tokenizer.encode(" A B", add_special_tokens=False)] += 200
    plain = Writing(Request(("Why?",), ()), length, (), sampling_temperature)
    _, *wanted = open_local(model, tokenizer).write([plain] + [replace(plain, wants_logprob=True)] * 8)
    for _, written in wanted:
        tokens = tokenizer.encode(written.text, add_special_tokens=False)
        expected = forward_logprob(model, tokenizer.encode("Why?"), tokens)
        assert written.logprob == pytest.approx(expected, abs=1e-3)


def test_samples_share_their_prompt():
    adapter, tokens = open_local(tiny_model(), tiny_tokenizer()), []
    adapter.model.get_input_embeddings().register_forward_hook(lambda _, x, __: tokens.append(x[0].numel()))
    prompt = " ".join(row["question"] for row in STARTER[:5])
    texts = {w.text for _, w in adapter.write([Writing(Request((prompt,), ()), 3, (), 1.0)] * 10)}
    assert len(texts) > 1
    assert sum(tokens) <= len(adapter.tokenizer.encode(prompt)) + 10 * 3


@allowing("writes its own answers", "could not be read")
def test_open_answers_with_every_signal_from_score_to_ask(smol, tmp_path):
    rows = [["What is the capital of France?", "paris"], ["What is the capital of Italy?", "Milan"]]
    path = write_csv(tmp_path / "q.csv", [["question", "answer"], *rows])
    scores = llmcal.score(
        smol,
        path,
        style="open",
        confidence="logits,votes,self-check",
        votes=2,
        instruction="Name the city only.\n\nQuestion: What is the capital of Spain?\nAnswer: Madrid",
    )
    assert scores.features["answer"].tolist() == ["Paris", "Rome"]
    assert scores.features["correct"].tolist() == [1, 0]
    assert set(scores.signals) == {"logits", "votes", "self-check"}
    prompt = scores.prompts["q"].request(rows[0][0], [])
    context = smol.tokenizer.encode(prompt.text(prompt.contexts[0], 0))
    own = np.exp(forward_logprob(smol.model, context, smol.tokenizer.encode(" Paris")))
    assert scores.features["confidence"][0] == pytest.approx(own, abs=1e-3)
    calibrator = llmcal.fit(scores, method="platt")
    answer = llmcal.Predictor(calibrator, smol).ask(rows[1][0])
    assert (answer.text, answer.confidence) == (
        "Rome",
        pytest.approx(calibrator.predict(scores).confidence[1], abs=1e-3),
    )


@allowing("set aside as shots", "fewer shots")
def test_shots_that_a_written_answer_has_no_room_for_are_counted(tiny_folder, tmp_path):
    rows = [[f"{'Say it again. ' * 12}What is {number}?", f"n{number}"] for number in range(8)]
    path = write_csv(tmp_path / "open.csv", [["question", "answer"], *rows])
    whole, short = (
        llmcal.score(tiny_folder, path, style="open", shots=6, max_length=length) for length in (None, 400)
    )
    assert (short.features["shots_dropped"] > whole.features["shots_dropped"]).all()
