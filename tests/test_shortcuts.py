"""The sampled softmax, updates by row, and the start from bigram counts."""

import json
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from distributed_helpers import WELL_CONDITIONED, StopAt, assert_same_run, curve
from engines import assert_close, engine_for, everything, random_rows

import minitrain
from minitrain.config.config import Config
from minitrain.distributed.placement import in_ranks
from minitrain.messages import UserError
from minitrain.models.architecture import architecture
from minitrain.models.bigrams import bigram_weights
from minitrain.models.saved import skeleton
from minitrain.monitoring.flops import flops_per_token
from minitrain.objectives.sampled_softmax import SampledSoftmax
from minitrain.training.batches import micro_batches
from minitrain.training.trainer import Callback

SHORTCUTS = ("sampled_softmax", "row_updates", "bigram_init")
backends = pytest.mark.parametrize("backend", ["torch", "mlx"])


@pytest.fixture(scope="module")
def source_code(tmp_path_factory):
    """Real text, with a vocabulary that an update meets a small part of."""
    path = tmp_path_factory.mktemp("code") / "code.jsonl"
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py"))
    path.write_text("".join(json.dumps({"text": file.read_text("utf-8")[:10_000]}) + "\n" for file in files))
    model = {"vocab_size": 2048, "layers": 1, "dim": 32, "seq_len": 32, "batch_size": 8}
    return {"data": str(path), "steps": 6, "log_every": 1, "sample_tokens": 0, "backend": "torch", **model}


class AlwaysSampled(Callback):
    def before_fit(self, trainer):
        update = trainer.engine.update

        def checked(batches):
            assert all(batch["candidates"].shape[1] == trainer.engine.objective.size < 1024 for batch in batches)
            return update(batches)

        trainer.engine.update = checked


@pytest.mark.parametrize("rows, length, classes", [(3, 5, 7), (9, 100, 5000), (2, 700, 5000)])
def test_a_biased_loss_and_its_gradients_are_torchs(B, rows, length, classes):
    rng = np.random.default_rng(0)
    shapes = (rows, length, 8), (classes, 8), (rows, classes)
    hidden, weight, bias = (rng.normal(size=shape).astype("f4") for shape in shapes)
    targets = rng.integers(-1, min(classes, 20), (rows, length), "i4")
    inputs = [torch.tensor(x, requires_grad=True) for x in (hidden, weight)]
    logits = inputs[0] @ inputs[1].T + torch.tensor(bias)[:, None]
    loss = F.cross_entropy(
        logits.flatten(0, 1), torch.tensor(targets).flatten().long(), ignore_index=-1, reduction="sum"
    )
    expected = [loss, *torch.autograd.grad(loss, inputs)]

    ours = partial(B.head_loss, targets=B.array(targets), bias=B.array(bias))
    if B.xp is torch:
        found = [loss := ours(*inputs), *torch.autograd.grad(loss, inputs)]
    else:
        loss, gradients = B.xp.value_and_grad(ours, (0, 1))(B.array(hidden), B.array(weight))
        found = [loss, *gradients]
    for got, want in zip(found, expected):
        np.testing.assert_allclose(B.numpy(got), want.detach(), rtol=1e-4, atol=1e-3)


def test_an_update_with_too_many_targets_takes_the_full_softmax():
    objective, rng = SampledSoftmax(64, np.full(1000, 0.01), row_tokens=10), np.random.default_rng(0)
    assert objective.prepared({"targets": np.arange(100).reshape(10, 10)}, rng).keys() == {"targets"}
    padded = objective.prepared({"targets": np.array([[5, 7, -1], [999, -1, -1]])}, rng)
    assert (padded["classes"] < 0).tolist() == [[False, False, True], [False, True, True]]
    assert (padded["bias"] == 0).sum(1).tolist() == [2, 1]  # a row's own targets alone were certain


@pytest.mark.parametrize("padded", [False, True])
def test_the_sampled_loss_is_the_full_one_and_validation_takes_the_full_one(source_code, tmp_path, padded):
    still = source_code | {"lr": 1e-9, "steps": 20, "bigram_init": True}
    if padded:
        text = "".join(json.loads(line)["text"] for line in Path(source_code["data"]).read_text().splitlines())
        still |= {"data": [text[i : i + 60] for i in range(0, len(text), 60)], "packing": "padded", "seq_len": 64}
    sampled = minitrain.train(**still, out=tmp_path / "sampled", callbacks=[AlwaysSampled()]).path
    full = minitrain.train(**still, sampled_softmax=False, out=tmp_path / "full").path
    assert 0 < abs((curve(sampled) - curve(full)).mean()) < 0.02
    assert curve(sampled, "valid_loss")[-1] == pytest.approx(curve(full, "valid_loss")[-1], abs=1e-4)


@pytest.mark.parametrize("model", ["llama", "sprint"])
def test_sparse_gradients_give_the_dense_update_and_leave_unused_rows_alone(model):
    options = {"row_updates": True} | WELL_CONDITIONED
    sparse, dense, mlx = (
        engine_for(backend, model, "muon", options=options, vocab_size=60) for backend in ("torch", "torch", "mlx")
    )
    for weight in dense.weights.values():
        weight.sparse_gradient = False
    before = everything(sparse)["embed_tokens.weight"]
    for seed in range(4):
        for engine in (sparse, dense, mlx):
            engine.update(micro_batches(random_rows(seed=seed), 4))
    assert sparse.weights["embed_tokens.weight"].grad.is_sparse
    assert_close(everything(sparse), everything(dense))
    assert_close(everything(sparse), everything(mlx), 1e-4)
    moved = (everything(sparse)["embed_tokens.weight"] != before).any(1)
    assert moved[:40].all() and not moved[40:].any()


def test_the_first_weights_are_a_bigram_model():
    rng = np.random.default_rng(0)
    table = rng.dirichlet(np.full(20, 0.3), 20)
    tokens = np.zeros((400, 500), int)
    for column in range(1, 500):
        tokens[:, column] = (rng.random((400, 1)) > table[tokens[:, column - 1]].cumsum(1)).sum(1)
    first, second = tokens[:, :-1].ravel(), tokens[:, 1:].ravel()
    losses = []
    for dim in (4, 12, 64):  # the last is wider than the vocabulary, of which a third never occurs
        embedding, head = map(torch.tensor, bigram_weights(tokens, 30, dim, seed=0))
        torch.testing.assert_close(embedding.square().mean(1), torch.ones(30))
        losses.append(F.cross_entropy((embedding @ head.T)[first], torch.tensor(second)).item())
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] == pytest.approx(-np.log(table[first, second]).mean(), abs=0.05)


@backends
@pytest.mark.parametrize("model", ["llama", "sprint", "gpt2", "mixtral"])
def test_they_are_the_default_and_resume_exactly(source_code, tmp_path, backend, model):
    options = source_code | {"backend": backend, "model": model}
    whole = minitrain.train(**options, out=tmp_path / "whole", callbacks=[AlwaysSampled()])
    assert [bool(whole.config[name]) for name in SHORTCUTS] == [True, model != "gpt2", model != "gpt2"]
    minitrain.train(**options, out=tmp_path / "broken", callbacks=[StopAt(3)])
    assert_same_run(minitrain.train(resume=True, out=tmp_path / "broken").path, whole.path)


def train_all(jobs):
    for options in jobs:
        minitrain.train(**options)


def test_micro_batches_processes_and_backends_change_only_rounding(source_code, tmp_path):
    options = source_code | WELL_CONDITIONED | {"precision": "fp32"}
    reference = minitrain.train(**options, out=tmp_path / "reference").path
    alone = {
        "pieces": {"micro_batch_size": 3},
        "mlx": {"backend": "mlx"},
        "traced": {"backend": "mlx", "compile": True},
    }
    together = {"ddp": {"shares": [3, 1]}, "fsdp": {"strategy": "fsdp"}}
    jobs = {name: options | change | {"out": tmp_path / name} for name, change in (alone | together).items()}
    train_all([jobs[name] for name in alone])
    in_ranks(Config(backend="torch", nproc=2), partial(train_all, [jobs[name] for name in together]))
    for name in jobs:
        assert_same_run(tmp_path / name, reference, 2e-4)


@pytest.mark.gpu
def test_a_card_follows_the_cpu(source_code, tmp_path):
    runs = [minitrain.train(**source_code, device=device, out=tmp_path / device).path for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*map(curve, runs), rtol=0.01)


def test_the_profile_counts_only_the_logits_that_are_computed(B):
    model = skeleton(B, architecture(vocab_size=1000, context=8, layers=1, dim=16))
    assert flops_per_token(model, 8) - flops_per_token(model, 8, logits=100) == pytest.approx(6 * 900 * 16)


def test_a_run_that_began_before_they_existed_goes_on_without_them(source_code, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("minitrain.planning.resolve.shortcuts_for", lambda *_: {})
        whole = minitrain.train(**source_code, out=tmp_path / "whole").path
        broken = minitrain.train(**source_code, out=tmp_path / "broken", callbacks=[StopAt(3)]).path
    assert not any(minitrain.train(resume=True, out=broken).config[name] for name in SHORTCUTS)
    assert_same_run(broken, whole)


def test_together_they_learn_more_in_as_many_updates(source_code, tmp_path):
    options = source_code | {"steps": 100}
    plain = minitrain.train(**options, sampled_softmax=False, out=tmp_path / "plain")
    assert not any(plain.config[name] for name in SHORTCUTS)
    assert minitrain.train(**options, out=tmp_path / "short").evaluate()["loss"] < plain.evaluate()["loss"] - 0.1


def test_where_they_are_off_or_refused(source_code, tiny, tmp_path):
    small = minitrain.train(**tiny, model="sprint", out=tmp_path / "small")
    assert not any(small.config[name] for name in SHORTCUTS)
    repeated = minitrain.train(**source_code | {"steps": 10_000}, out=tmp_path / "repeated", callbacks=[StopAt(1)])
    assert not any(repeated.config[name] for name in SHORTCUTS)
    first = minitrain.train(**source_code, out=tmp_path / "first").path
    further = {"data": source_code["data"], "steps": 2, "sample_tokens": 0}
    tuned = minitrain.train(**further, init_from=first, out=tmp_path / "tuned")
    assert not any(tuned.config[name] for name in SHORTCUTS)
    for options, message in [
        (further | {"init_from": first, "bigram_init": True}, "Leave out bigram_init"),
        (further | {"init_from": small.path, "sampled_softmax": True}, "caps its logits"),
        (tiny | {"tie_embeddings": True, "bigram_init": True}, "tie_embeddings"),
        (tiny | {"optimizer": "adamw", "row_updates": True}, "no effect"),
        (tiny | {"model": "calm", "sampled_softmax": True}, "no effect"),
    ]:
        with pytest.raises(UserError, match=message):
            minitrain.train(**options, out=tmp_path / "refused")
