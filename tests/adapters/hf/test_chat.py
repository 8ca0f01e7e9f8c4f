"""The answer is read where the model writes it, whatever its template."""

import numpy as np
import pytest

import llmcal
from llmcal.adapters.hf.loading import open_local
from tests.helpers import CHAT_TEMPLATE, RANDOM_MODEL, ask, forward_logprob, tiny_model, tiny_tokenizer

pytestmark = RANDOM_MODEL
TURNS = "{% for m in messages %}[{{ m.role }}]LEAD{{ m.content }}</s>{% endfor %}"


def template(lead="", prompt=""):
    turns = TURNS.replace("LEAD", "{% if m.role == 'assistant' %}" + lead + "{% endif %}")
    return turns + "{% if add_generation_prompt %}[assistant]" + prompt + "{% endif %}"


SWITCHED = template(prompt="{% if ponder_thinking is false %}<think>\n\n</think>\n\n{% endif %}")
PLACES = {
    "plain": (template(), "[assistant]", "A"),
    "a switch": (SWITCHED, "[assistant]<think>\n\n</think>\n\n", "A"),
    "a channel": (template(lead="<chan>final<msg>"), "[assistant]<chan>final<msg>", "A"),
    "an open thought": (template(prompt="<reasoning>\n"), "[assistant]<reasoning>\n\n</reasoning>\n\n", "A"),
    "only in the prompt": (template(prompt="<chan>thought\n<end>"), "[assistant]<chan>thought\n<end>", "A"),
    "a space": (template(lead=" "), "[assistant]", " A"),
}
SHARED = {
    "llama3_1": "assistant<|end_header_id|>\n\n",
    "qwen3": "assistant\n<think>\n\n</think>\n\n",
    "qwen3_5_think": "assistant\n<think>\n\n</think>\n\n",
    "glm4moe": "<|assistant|>\n<think></think>\n",
    "gptoss": "assistant<|channel|>final<|message|>",
    "deepseekv3": "</think>\n\n",
}


def seen(source, **options):
    tokenizer = tiny_tokenizer(chat_template=source)
    (encoded,) = open_local(tiny_model(max_position_embeddings=2048), tokenizer).encoder.encode(
        [ask("Why?", "A", "B", chat=True, **options)]
    )
    return tokenizer.decode(encoded.contexts[0]), tokenizer.decode(encoded.continuations[0])


@pytest.mark.parametrize("name", PLACES)
def test_the_place_is_found_from_the_template(name):
    source, ending, scored = PLACES[name]
    prompt, continuation = seen(source)
    assert prompt.endswith(ending)
    assert continuation == scored


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("shots", [(), (("How?", "B"),)])
def test_the_templates_of_real_models(shared, name, shots):
    (path,) = (shared / "chat-templates").glob(f"{name}.*")
    prompt, continuation = seen(path.read_text(encoding="utf-8"), shots=shots)
    assert prompt.endswith(SHARED[name])
    assert continuation == "A"


def test_preview_shows_the_same_place():
    (row,) = llmcal.preview("starter", tokenizer=tiny_tokenizer(chat_template=SWITCHED), chat=True, limit=1)
    assert row["prompt"].endswith("</think>\n\n")


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_a_special_token_in_a_question_stays_text(sentencepiece, chat):
    tokenizer = tiny_tokenizer(sentencepiece)
    (encoded,) = open_local(tiny_model(), tokenizer).encoder.encode(
        [ask("Is </s> an end?", "A</s>", "B", chat=chat)]
    )
    ids = encoded.contexts[0] + encoded.continuations[0]
    assert ids.count(tokenizer.eos_token_id) == chat  # the template's own
    assert "Is </s> an end?" in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("source", "chat", "before", "after", "space"),
    [
        (SWITCHED, True, "<s>[user]{}</s>[assistant]<think>\n", "\n</think>\n\n", ""),
        (CHAT_TEMPLATE, False, "<s>{} Let's think step by step.", "\n\nAnswer:", " "),
    ],
)
def test_after_thinking_the_scores_are_a_forward_pass_over_the_stored_reasoning(
    source, chat, before, after, space
):
    model, tokenizer = tiny_model(), tiny_tokenizer(chat_template=source)
    scores = llmcal.score(model, "starter", tokenizer=tokenizer, think=12, limit=4, chat=chat)
    for row, asked in enumerate(llmcal.preview("starter", style="letter", limit=4)):
        text = before.format(asked["prompt"]) + scores.features["reasoning"][row] + after
        context, *wholes = tokenizer([text, *(text + space + x for x in "ABCD")], add_special_tokens=False)[
            "input_ids"
        ]
        plain = [forward_logprob(model, context, whole[len(context) :]) for whole in wholes]
        np.testing.assert_allclose(scores.logprobs[row], plain, atol=1e-3)
    assert all(scores.features["reasoning"])
    assert llmcal.evaluate(scores)["pooled"]["thoughts_cut"] == 4


@pytest.mark.parametrize("style", ["letter", "cloze"])
def test_options_without_mass_are_named_on_the_first_chunk(style):
    import torch

    model, tokenizer = tiny_model(), tiny_tokenizer()
    model.lm_head = torch.nn.Linear(model.lm_head.in_features, model.lm_head.out_features)
    model.lm_head.bias.data[tokenizer.pad_token_id] = 40  # as a model that is set on opening a thought
    with pytest.warns(llmcal.LlmcalWarning, match="on the first 64 questions.*thinking tag"):
        llmcal.score(model, "starter", tokenizer=tokenizer, chat=True, style=style)
