"""The head reads only the positions that have a target, on both backends and in a recorded update."""

import mlx.core as mx
import numpy as np
import pytest
from engines import assert_close, engine_for, everything, gradient, random_rows
from mlx.nn import losses
from mlx.utils import tree_flatten
from test_verification import capture_on_cpu

import minitrain
from minitrain.backends import mlx_ops, torch_graph
from minitrain.training.batches import micro_batches
from minitrain.training.trainer import Trainer
from minitrain.training.verification import GRAPH

backends = pytest.mark.parametrize("backend", ["torch", "mlx"])


def with_prompts(prompt, seed=0):
    rows = random_rows(4, 16, seed, masked=0.1)
    rows["targets"][:, :prompt] = -1
    return rows


@backends
@pytest.mark.parametrize("prompt", [5, 15, 16])
def test_loss_and_gradient_are_those_of_all_positions(backend, prompt):
    engine, batches = engine_for(backend), micro_batches(with_prompts(prompt), 3)
    marked = engine.marked(batches)
    assert all(len(batch["counted"]) <= 2 * max(16 - prompt, 1) for batch in marked)
    assert_close(gradient(engine, marked), gradient(engine, batches))


def test_training_and_validation_spare_the_head_the_prompts(B, tiny, tmp_path, monkeypatch):
    def counting(hidden, *rest):
        read.append(np.prod(hidden.shape[:-1]))
        return head_loss(hidden, *rest)

    read, head_loss = [], B.head_loss
    monkeypatch.setattr(B, "head_loss", counting)
    records = [{"prompt": f"{number} is a number, is it not? ", "completion": "Yes"} for number in range(10, 50)]
    options = {"data": records, "seq_len": 64, "batch_size": 2, "steps": 2, "backend": B.xp.__name__.split(".")[0]}
    minitrain.train(**tiny | options, out=tmp_path)
    assert read and max(read) <= 2 * 64 / 4


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.needs("compiler"))])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=["trained", "frozen"])
def test_mlx_gives_the_plain_gradient_of_a_head_in_chunks(dtype, compiled, monkeypatch):
    def plain(hidden, weight):
        return 3 * (losses.cross_entropy(hidden @ weight.T, mx.maximum(targets, 0)) * (targets >= 0)).sum()

    monkeypatch.setattr(mlx_ops, "_chunk_rows", lambda weight: 4)
    mx.random.seed(0)
    targets, wanted = mx.arange(-1, 9), (0, 1) if dtype == mx.float32 else (0,)
    chunked = mx.value_and_grad(lambda *arrays: 3 * mlx_ops.head_loss(*arrays, targets), wanted)
    chunked = mx.compile(chunked) if compiled else chunked
    for _ in range(2):
        arrays = mx.random.normal((10, 8)), mx.random.normal((12, 8)).astype(dtype)
        found, want = tree_flatten(chunked(*arrays)), tree_flatten(mx.value_and_grad(plain, wanted)(*arrays))
        assert_close(dict(found), dict(want), 1e-4)


def test_a_graph_is_recorded_again_only_for_more_targets(monkeypatch):
    def trained(engine):
        trainer = Trainer(engine, None, 5, 4, 4)
        for seed, prompt in enumerate([12, 14, 6, 13, 0]):
            trainer.update(with_prompts(prompt, seed))
        return everything(engine)

    want, captures = trained(engine_for("torch")), []
    monkeypatch.setattr(torch_graph, "capture", lambda *given: captures.append(1) or capture_on_cpu(*given))
    engine = engine_for("torch")
    engine.traced = engine.verified = True
    engine.tune([GRAPH])
    monkeypatch.setattr(engine.B, "accelerated", lambda: True)
    assert_close(trained(engine), want, 2e-4)
    assert len(captures) == 3 and engine.record
