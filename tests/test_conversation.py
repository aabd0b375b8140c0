"""A chat keeps the KV cache of what it has read, and answers as if it had not."""

import numpy as np
import pytest
from random_models import BACKENDS, built, random_model

from minitrain.data.tokenizer import byte_tokenizer
from minitrain.inference.conversation import Conversation
from minitrain.inference.generation import encode_prompt, generate
from minitrain.inference.sampling import Sampling

TURNS = "{% for message in messages %}{{ message.content }}|{% endfor %}"
SHORTENING = "{% for message in messages[:-1] %}{{ message.content[:4] }}|{% endfor %}{{ messages[-1].content }}|"
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 8.0}
SPRINT = {"smear": True, "value_embeddings": True, "mix_embedding": True, "hash_rows": 64, "longest_ngram": 3}
MESSAGES = ["first of all", "and second", "a third one", "the last"]
SAMPLING = Sampling(max_tokens=6, temperature=0.5, seed=0, repetition_penalty=1.2)


def conversation(backend, template=TURNS, **settings):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    model = built(random_model(tokenizer=tokenizer, **{"context": 256} | settings), backend)
    return Conversation(model, tokenizer, SAMPLING, "Be brief.")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"family": "gpt2"},
        {"family": "sprint", "extras": SPRINT},
        {"window": 8, "kv_heads": 2},
        {"context": 48},
        {"template": SHORTENING},
        {"rope_scaling": LONGROPE | {"original_max_position_embeddings": 32}},
    ],
    ids=["llama", "gpt2", "sprint", "window", "forgetting", "rewritten turns", "longrope"],
)
def test_answers_are_those_without_a_kept_cache(backend, settings, monkeypatch):
    monkeypatch.setattr("minitrain.inference.conversation.PIECE", 5)
    talk = conversation(backend, **settings)
    answers = []
    for message in MESSAGES:
        answers.append("".join(talk.answer(message)))
        assert [answers[-1]] == generate(talk.model, talk.tokenizer, [talk.system + talk.history[:-1]], SAMPLING)
    assert len(set(answers)) > 1


def test_no_prompt_is_read_twice_unless_its_reading_was_interrupted(monkeypatch):
    def reading(ids, *arguments, **options):
        read.append(ids.shape[1])
        if ord("!") in ids[0, 1:]:
            raise KeyboardInterrupt
        return logits(ids, *arguments, **options)

    talk, lengths, prefills = conversation("torch"), [0], []
    logits = talk.model.logits
    monkeypatch.setattr(talk.model, "logits", reading)
    for message in MESSAGES:
        read = []
        list(talk.answer(message))
        prefills.append(read[0])
        lengths.append(len(encode_prompt(talk.tokenizer, talk.system + talk.history[:-1])))
    assert prefills == np.diff(lengths).tolist()
    with pytest.raises(KeyboardInterrupt):
        list(talk.answer("Stop!"))
    monkeypatch.undo()
    answer = "".join(talk.answer("Go on"))
    assert [answer] == generate(talk.model, talk.tokenizer, [talk.system + talk.history[:-1]], SAMPLING)
