"""The CALM model on both backends, with random weights."""

from dataclasses import fields
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from minitrain.backends.base import get_backend
from minitrain.calm.brier import brier_lm
from minitrain.calm.chunks import chunked
from minitrain.calm.decoding import ChunkSteps, prompt_chunks
from minitrain.calm.model import OF_THE_RUN, TERMS, Calm
from minitrain.calm.options import CalmOptions
from minitrain.calm.temperature import choose_chunk
from minitrain.config.config import Config
from minitrain.config.model import family
from minitrain.inference.decoding import sample_tokens
from minitrain.inference.sampling import Sampling
from minitrain.models.architecture import architecture
from minitrain.models.model import Model, shapes
from minitrain.optim.groups import groups
from minitrain.training.batches import micro_batches
from minitrain.training.engine import Setup
from minitrain.training.mlx_engine import MLXEngine
from minitrain.training.torch_engine import TorchEngine

BACKENDS = ["torch", "mlx"]
SALIENCE = [{}, {"salience": True}, {"salience": True, "normalize_salience": True, "memory_buffer_size": 2}]
EVERYTHING = {f"{term}_weight": 0.5 for term in TERMS} | {"salience": True, "freeze_autoencoder": False}


def build(backend, **options):
    config = Config(**{"autoencoder_dim": 16, "latent_dim": 8, "noise_dim": 4} | options)
    arch = family("calm").configured(architecture("calm", vocab_size=20, context=24, layers=2, dim=16), config)
    model, rng = Calm(get_backend(backend), arch), np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.3, shape).astype("f4") for name, shape in shapes(model).items()}
    return model.filled(lambda name: weights[name] + name.endswith("norm.weight"))


def some_rows():
    tokens = np.random.default_rng(1).integers(20, size=(4, 25), dtype="i4")
    targets, positions = tokens[:, 1:].copy(), np.tile(np.arange(24, dtype="i4"), (4, 1))
    targets[0, :9], targets[1, 14:], positions[1, 14:], positions[2, 10:] = -1, -1, -1, np.arange(14)
    return {"ids": tokens[:, :-1], "targets": targets, "positions": positions}


def gradients(model, size=4, precision="fp32"):
    B = model.B
    weights = {name: B.numpy(weight) for name, weight in B.weights(model).items()}
    kind = TorchEngine if B.xp.__name__ == "torch" else MLXEngine
    engine = kind(model, weights.get, Setup(groups(model, Config()), np.ones(1, "f4"), precision))
    B.seed(0)
    parts = engine.gradients(micro_batches(some_rows(), size))
    return [{name: B.numpy(value) for name, value in part.items()} for part in parts]


@pytest.fixture
def same_noise_in_every_row(monkeypatch):
    for B in map(get_backend, BACKENDS):
        for name, draw in (("uniform", np.random.Generator.random), ("normal", np.random.Generator.standard_normal)):

            def noise(shape, key=None, B=B, draw=draw):
                return B.array(np.broadcast_to(draw(np.random.default_rng(0), shape[1:], "f4"), shape).copy())

            monkeypatch.setattr(B, name, noise)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 4), st.sampled_from(BACKENDS))
def test_each_input_chunk_is_the_text_just_before_its_target(size, count, phase, backend):
    B, length, phase = get_backend(backend), size * count, phase % size
    text = np.arange(length + 1, dtype="i4")[None]
    batch = {"ids": B.array(text[:, :-1]), "targets": B.array(text[:, 1:])}
    chunks = chunked(B, batch, size, B.array(np.array([[phase]], "i4")))
    inputs, targets = B.numpy(chunks.inputs).ravel(), B.numpy(chunks.targets).ravel()
    assert inputs.tolist() == [-1] * (size - 1 - phase) + list(range(length - size + phase + 1))
    assert targets[targets >= 0].tolist() == list(range(phase + 1, length + 1 - (-phase % size)))


@pytest.mark.parametrize("options", SALIENCE)
@pytest.mark.parametrize("backend", BACKENDS)
def test_no_position_sees_a_later_one_another_row_or_another_document(backend, options):
    model, rows = build(backend, **options), some_rows()
    B = model.B

    def states(ids):
        chunks = chunked(B, {name: B.array(array) for name, array in (rows | {"ids": ids}).items()}, 4)
        return B.numpy(model.hidden(chunks.inputs, chunks.positions, None))

    for row, column, affected in ((3, 12, [3, 4, 5]), (3, 13, [4, 5]), (2, 3, [1, 2]), (2, 9, [])):
        ids = rows["ids"].copy()
        ids[row, column] = (ids[row, column] + 1) % 20
        changed = np.argwhere((states(ids) != states(rows["ids"])).any(-1))
        assert changed.tolist() == [[row, place] for place in affected]


@pytest.mark.parametrize("options", SALIENCE)
@pytest.mark.parametrize("backend", BACKENDS)
def test_cached_generation_in_a_batch_equals_uncached_generation_alone(backend, options):
    model, prompts = build(backend, **options), [[1], [2, 7], [1, 8, 2, 8, 1, 8, 2], list(range(12))]
    B, noise = model.B, np.random.default_rng(0).random((4, 4, 1, 5), "f4")
    with B.inference(model):
        steps = ChunkSteps(model, prompts, 4, 20, Sampling(temperature=1))
        cached = [steps.first(B.array(noise[0]))]
        for step, index in enumerate([0, 1, B.array(np.int32(2))], 1):  # an array is the form that is replayed
            cached.append(steps.next(cached[-1], index, B.array(noise[step])))
        for row, prompt in enumerate(prompts):
            for step in range(4):
                chunks = B.array(prompt_chunks([prompt], 4)[0])
                prompt = prompt + model.draw(chunks, None, None, B.array(noise[step, [row], :, :-1]))[0, 0].tolist()
                assert cached[step][row].tolist() == prompt[-4:]


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"temperature": 2, "top_k": 3}, {"top_p": 0.5}])
@pytest.mark.parametrize("backend", BACKENDS)
def test_decoding_candidates_in_part_picks_the_chunk_that_decoding_all_would(backend, options):
    model, prompts, sampling = build(backend), [[1], [1], [2], [7]] * 4, Sampling(**options)
    B, noise = model.B, model.B.array(1 - np.random.default_rng(0).random((16, 200, 5), "f4"))
    with B.inference(model):
        drawn = model.draw(B.array(prompt_chunks(prompts, 4)[0]), None, None, noise[..., :-1])
        chosen = ChunkSteps(model, prompts, 1, 20, sampling).first(noise)
    assert chosen.tolist() == choose_chunk(B, drawn, noise[:, 0, -1:], sampling).tolist()
    distinct = [len(np.unique(B.numpy(drawn)[0, :, :length], axis=0)) for length in (1, 2, 3, 4)]
    assert distinct[0] < distinct[1] < distinct[2] < distinct[3] < 200  # each token parts some, and some stay equal


@pytest.mark.parametrize("temperature", [0, 0.5, 0.8, 1, 2])
def test_one_seed_gives_one_text_on_both_backends_past_the_context(temperature):
    texts, sampling = [], Sampling(max_tokens=30, temperature=temperature, seed=3)
    for model in map(build, BACKENDS):
        with model.B.inference(model):
            texts.append(np.hstack(list(sample_tokens(model, [[3], list(range(19)) * 2], sampling, 20))).tolist())
    assert texts[0] == texts[1] and len(texts[0][0]) == 32


def test_terms_and_gradients_depend_on_neither_split_backend_nor_recomputation(same_noise_in_every_row):
    want = gradients(build("torch", **EVERYTHING))
    assert {*TERMS, "autoencoder_loss"} < want[0].keys()
    assert [name for name, gradient in want[1].items() if not gradient.any()] == []
    for backend, size, recompute in (("torch", 1, True), ("mlx", 4, False), ("mlx", 3, True)):
        model = build(backend, **EVERYTHING)
        model.activation_checkpointing = recompute
        for ours, theirs in zip(gradients(model, size), want):
            for name in theirs:
                assert_allclose(ours[name], theirs[name], rtol=2e-3, atol=2e-3, err_msg=name)


@pytest.mark.parametrize("backend", BACKENDS)
def test_bf16_keeps_the_bias_in_fp32_and_the_loss_near(backend, same_noise_in_every_row):
    model = build(backend, **EVERYTHING)
    want, got = gradients(model)[0]["loss"], gradients(model, precision="bf16")[0]["loss"]
    assert_allclose(got, want, rtol=0.02)
    B = model.B
    bias = B.numpy(model.salience(B.cast(B.normal((1, 2048, 16)), B.xp.bfloat16), None, None))[0, 0]
    assert_allclose(np.diff(bias[1:, 0]), bias[1, 0] - bias[0, 0], atol=1e-3)


CHANGES = {"chunk": 2, "latent_dim": 6, "autoencoder_dim": 8, "head_blocks": 2, "noise_dim": 3, "head_samples": 3}
CHANGES |= {"target_samples": 5, "memory_buffer_size": 1, "kl_floor": 3}


@pytest.mark.parametrize("name", sorted({f.name for f in fields(CalmOptions)} - {*OF_THE_RUN, "autoencoder_target"}))
def test_every_option_changes_the_gradient(name):
    before = getattr(Config(**EVERYTHING), name)
    after = CHANGES.get(name, not before if isinstance(before, bool) else 0.77)
    one, other = (gradients(build("torch", **EVERYTHING | {name: value}))[1] for value in (before, after))
    assert one.keys() != other.keys() or any(not np.array_equal(one[key], other[key]) for key in one)


def test_the_predictors_targets_give_the_encoder_no_gradient(same_noise_in_every_row):
    one, other = (gradients(build("torch", freeze_autoencoder=False, energy_weight=weight))[1] for weight in (1, 50))
    assert_allclose(one["autoencoder.to_latent.weight"], other["autoencoder.to_latent.weight"], rtol=1e-5)
    assert_allclose(50 * one["head.to_latent.weight"], other["head.to_latent.weight"], atol=1e-3)


class Sticky(Model):
    """Repeats the last bit with probability 0.9, so many bits at a time."""

    noise_dim = 8

    def draw(self, chunks, positions, cache, noise):
        flips = self.B.xp.cumsum(self.B.cast(noise[..., : self.chunk_size] > 0.9, self.B.xp.int32), -1)
        return (chunks[:, -1:, -1:] + flips) % 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_brier_lm_of_a_markov_chain_is_exact_for_any_chunk(backend, size):
    bits = (np.random.default_rng(0).random((1500, 49)) > 0.9).cumsum(1).astype("i4") % 2
    rows = {"ids": bits[:, :-1], "targets": np.where(np.arange(48) < 40, bits[:, 1:], -1).astype("i4")}
    model = Sticky(get_backend(backend), architecture(vocab_size=2, context=48, layers=1, dim=8))
    model.chunk_size = size
    found, collision = brier_lm(model, [rows], 1000), 0.9**2 + 0.1**2
    assert_allclose([found[f"brier_{n}"] for n in range(1, 5)], collision ** np.arange(1, 5), atol=0.025)
    assert_allclose(found["brier_lm"], 100 * collision**2.5, atol=2)


def test_a_traced_update_and_step_of_generation_never_ask_the_host(same_noise_in_every_row):
    from torch.fx.experimental.proxy_tensor import make_fx

    model = build("torch", **EVERYTHING)
    B, halves = model.B, micro_batches(some_rows(), 2)
    one, other = ({name: B.array(value) for name, value in half.items()} for half in halves)
    with B.xp.no_grad():
        traced = make_fx(lambda batch: model(batch)["objective"])(one)
        assert traced(other).item() == pytest.approx(model(other)["objective"].item())

    with B.inference(model):
        steps, noise = ChunkSteps(model, [[1, 2], [3] * 6], 4, 20, Sampling()), B.normal((2, 30, 5)).sigmoid()
        chunk, places = steps.first(noise), B.arange(2)
        with patch.object(B, "accelerated", lambda: True), patch.object(B.torch_cpu, "is_eager", lambda x: False):
            traced = make_fx(lambda *inputs: steps.next(*inputs))(chunk, places[0], noise)  # a GPU's step
        assert traced(chunk + 0, places[1], 1 - noise).tolist() == steps.next(chunk, 1, 1 - noise).tolist()
