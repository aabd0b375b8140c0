from dataclasses import replace
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import BACKENDS, built, logits_of, random_model, small_bpe
from tokenizers import processors

import minitrain
from minitrain.backends.base import get_backend
from minitrain.data.tokenizer import byte_tokenizer, char_tokenizer
from minitrain.inference import generation
from minitrain.inference.decoding import Steps, sample_tokens
from minitrain.inference.generation import encode_prompt, generate, stream, until_stop, whole_characters
from minitrain.inference.sampling import Sampling, choose
from minitrain.messages import UserError
from minitrain.models.model import Model

GREEDY = Sampling(max_tokens=14, temperature=0)
LETTERS = char_tokenizer("abcdefghijklmnopqrstuvwxyz ")
IDEAS = {"mix_embedding": True, "smear": True, "value_embeddings": True, "hash_rows": 64, "longest_ngram": 4}
FAMILIES = [("llama", {"kv_heads": 2, "window": 5}), ("gpt2", {}), ("mixtral", {}), ("sprint", {"extras": IDEAS})]
PROMPTS = [[1], [5, 3, 8, 2, 2], list(range(20))]


def tokens_of(model, prompts, sampling):
    with model.B.inference(model):
        return np.hstack(list(sample_tokens(model, prompts, sampling, model.arch.vocab_size))).tolist()


def without_cache(model, prompt, tokens):
    context = model.arch.context
    row, new = prompt[-context:], []
    for _ in range(tokens):
        new.append(int(logits_of(model, [row])[0, -1].argmax()))
        row = [*row, new[-1]][-(context if len(row) < context else context // 2) :]
    return new


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("family", "options"), FAMILIES)
def test_a_batch_past_the_context_equals_each_prompt_without_a_cache(backend, family, options):
    model = built(random_model(family, context=12, **options), backend)
    assert tokens_of(model, PROMPTS, GREEDY) == [without_cache(model, prompt, 14) for prompt in PROMPTS]


@pytest.mark.parametrize(("prompts", "penalty"), [(PROMPTS, 1.5), (PROMPTS[:1], 1)])
@pytest.mark.parametrize(("family", "options"), FAMILIES)
def test_the_step_still_works_when_traced_once(family, options, prompts, penalty, monkeypatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    monkeypatch.setattr("minitrain.backends.torch_cpu.is_eager", lambda *_: False)  # a GPU's kernels
    model, noise = built(random_model(family, **options)), torch.ones(len(prompts), 1)
    sampling = GREEDY.but(repetition_penalty=penalty)
    steps = Steps(model, prompts, 14, model.arch.vocab_size, sampling)

    def step(*inputs):
        tokens.append(steps.next(*inputs))  # tracing also runs the step
        return tokens[-1]

    with model.B.inference(model), patch.object(model.B, "accelerated", lambda: True):
        tokens = [steps.first(noise)]
        replay = make_fx(step)(tokens[0], torch.tensor(0), noise)
        for index in torch.arange(1, 13):
            tokens.append(replay(tokens[-1], index, noise))
    assert torch.hstack(tokens).tolist() == tokens_of(model, prompts, sampling)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sampling", [GREEDY, Sampling(max_tokens=14, top_k=20, top_p=0.9, repetition_penalty=2, seed=0)]
)
@pytest.mark.parametrize(("family", "options"), FAMILIES)
def test_cuda_gives_the_tokens_of_the_cpu(family, options, sampling):
    saved, B = random_model(family, **options), get_backend("torch")
    want = tokens_of(built(saved), PROMPTS, sampling)
    try:
        B.use_device("cuda")
        torch.set_float32_matmul_precision("highest")
        assert tokens_of(built(saved), PROMPTS, sampling) == want
    finally:
        B.use_device("cpu")


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(temperature=st.floats(0.1, 3), top_k=st.integers(0, 14), top_p=st.floats(0.01, 1), seed=st.integers(0, 99))
def test_the_distribution_is_that_of_transformers(backend, temperature, top_k, top_p, seed):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    B, logits = get_backend(backend), np.random.default_rng(seed).normal(0, 2, (1, 12)).astype("f4")
    want = torch.tensor(logits)
    for warp in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 12), TopPLogitsWarper(top_p):
        want = warp(None, want)
    noise, sampling = np.arange(1, 1001, dtype="f4") / 1000, Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
    tokens = B.numpy(choose(B, B.array(logits.repeat(1000, 0)), B.array(noise[:, None]), sampling))[:, 0]
    assert want[0, tokens].isfinite().all()
    np.testing.assert_allclose(np.bincount(tokens, minlength=12) / 1000, want.softmax(-1)[0], atol=0.002)


def test_a_seed_gives_one_text_streamed_or_not_on_both_backends():
    saved, sampling = random_model(tokenizer=small_bpe()), Sampling(max_tokens=80, seed=3)
    texts = set()
    for backend in BACKENDS:
        model = built(saved, backend)
        texts |= {*generate(model, saved.tokenizer, ["The"], sampling)}
        texts |= {"".join(stream(model, saved.tokenizer, "The", sampling))}
    assert len(texts) == 1
    for seed in (4, None, None):
        texts |= {*generate(model, saved.tokenizer, ["The"], replace(sampling, seed=seed))}
    assert len(texts) == 4


def test_repeated_prompts_differ_across_batches(monkeypatch):
    monkeypatch.setattr(generation, "BATCH", 2)
    saved = random_model(tokenizer=small_bpe())
    assert len(set(generate(built(saved), saved.tokenizer, ["The"] * 5, Sampling(max_tokens=9, seed=0)))) == 5


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sample_in_bf16_leaves_training_undisturbed(backend):
    saved = random_model(tokenizer=LETTERS, dropout=0.5)
    model, B = built(saved, backend), get_backend(backend)
    model.dtype = B.xp.bfloat16
    B.seed(0)
    want = B.numpy(B.uniform((4,)))
    B.seed(0)
    for _ in stream(model, LETTERS, "abc", Sampling(max_tokens=9, seed=1)):
        assert model.training and torch.is_grad_enabled()
    assert len(set(generate(model, LETTERS, ["abc"] * 2, GREEDY))) == 1
    assert model.training and (B.numpy(B.uniform((4,))) == want).all()


def test_ids_beyond_the_tokenizer_are_never_chosen():
    model = built(random_model(tokenizer=LETTERS, vocab_size=512))
    texts = generate(model, LETTERS, ["a"] * 20, Sampling(max_tokens=1, temperature=50, seed=0))
    assert sum(map(len, texts)) >= 17  # an end of text is the only way to stay empty


class Reciter(Model):
    "Says `script`, three tokens a step, and then the letter x for ever."

    def recite(self, prompts, sampling, vocab_size, make_steps):
        self.prompts = prompts
        for self.steps in count():
            yield np.array([[*self.script[3 * self.steps :], 120, 120, 120][:3]] * len(prompts))


@pytest.fixture(autouse=True)
def reciters_draw_their_own_tokens(monkeypatch):
    monkeypatch.setattr(
        generation, "sample_tokens", lambda model, *rest: getattr(type(model), "recite", sample_tokens)(model, *rest)
    )


def reciter(script):
    model = Reciter(get_backend("torch"), random_model().arch)
    model.script = script
    return model


def test_a_model_may_draw_several_tokens_a_step():
    tokenizer = byte_tokenizer()
    model = reciter([*b"abcd", tokenizer.eos_id])
    assert generate(model, tokenizer, [""], GREEDY) == ["abcd"]
    assert (model.steps, model.prompts) == (1, [[tokenizer.eos_id]])
    assert [generate(model, tokenizer, ["?"], Sampling(max_tokens=n)) for n in (0, 2)] == [[""], ["ab"]]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab", max_size=4)), st.text("ab", min_size=1, max_size=5))
def test_a_stop_string_is_found_however_the_text_is_cut(pieces, stop):
    assert "".join(until_stop(pieces, [stop])) == "".join(pieces).partition(stop)[0]


def test_a_stop_string_ends_the_work_too():
    model, sampling = reciter([*b"one\n\ntwo"]), Sampling(stop=["two", "\n\n"])
    assert generate(model, byte_tokenizer(), ["?", "!"], sampling) == ["one", "one"] and model.steps == 1
    assert "".join(stream(model, byte_tokenizer(), "?", sampling)) == "one" and model.steps == 1
    with pytest.raises(UserError, match="empty"):
        Sampling(stop="")


def test_an_answer_stops_where_the_template_ends_a_turn():
    tokenizer = byte_tokenizer()
    tokenizer.inner.add_special_tokens(["<over>"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<over>\n{% endfor %}"
    model, sampling = reciter([*b"ok", 257]), Sampling(max_tokens=4)
    assert generate(model, tokenizer, [[{"role": "user", "content": "hi"}], "hi"], sampling) == ["ok", "ok<over>x"]
    assert generate(model, tokenizer, ["hi"], replace(sampling, chat=True)) == ["ok"]
    assert model.prompts == [[*b"user:hi", 257, 10]]


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_no_piece_splits_a_character(text):
    pieces = list(whole_characters(small_bpe(), small_bpe().encode(text)))
    assert "".join(pieces) == text


def test_a_prompt_opens_as_its_tokenizer_says():
    tokenizer = byte_tokenizer()
    tokenizer.inner.add_special_tokens(["<s>"])
    for template, opening in ("<s> $A <|endoftext|>", [257]), ("$A <|endoftext|>", []):
        tokenizer.inner.post_processor = processors.TemplateProcessing(
            template, special_tokens=list(tokenizer.specials.items())
        )
        assert encode_prompt(tokenizer, "<s>") == [*opening, *b"<s>"]


@pytest.mark.parametrize(("prompt", "cause"), [("é", "no token for 'é'"), ([], "list of messages"), (7, "is text")])
def test_a_bad_prompt_is_named(prompt, cause):
    with pytest.raises(UserError, match=cause):
        generate(built(random_model(tokenizer=LETTERS)), LETTERS, [prompt], GREEDY)


def test_a_model_of_padded_rows_reads_a_prompt_as_the_start_of_a_document(tiny, tmp_path):
    run = minitrain.train(**tiny | {"packing": "padded", "steps": 30}, out=tmp_path)
    tokenizer = run.saved.tokenizer
    ids = [tokenizer.eos_id, *tokenizer.encode("T")]
    for _ in range(8):
        ids.append(int(run.model.logits(torch.tensor([ids]))[0, -1].argmax()))
    assert run.generate("T", temperature=0, max_tokens=8) == tokenizer.decode(ids[2:])
    drawn = [run.generate(["T"] * 20, temperature=1, max_tokens=4, seed=0, new_document=flag) for flag in (None, False)]
    assert drawn[0] != drawn[1]
