"""Salience takes memory for each pair of chunks, and the estimate knows it."""

import pytest
from engines import engine_for, random_rows, saved_bytes

import minitrain
from minitrain.training.batches import micro_batches
from minitrain.training.memory import needs

LENGTH = 2048


def calm(backend, salience):
    options = {"salience": salience, "chunk": 2, "head_samples": 2, "target_samples": 2}
    engine = engine_for(backend, "calm", heads=4, layers=2, dim=16, options=options)
    return engine, micro_batches(random_rows(1, LENGTH), 1), needs(engine.model, engine.setup, LENGTH).row


@pytest.mark.parametrize("salience", [False, True])
def test_the_estimate_is_the_peak_on_mlx(salience):
    engine, batches, estimate = calm("mlx", salience)
    engine.B.reset_peak()
    before = engine.B.memory().active
    engine.B.wait(engine.gradients(batches))
    assert estimate == pytest.approx(engine.B.memory().peak - before, rel=0.2)


def test_the_estimate_covers_what_torch_keeps():
    engine, batches, estimate = calm("torch", True)
    assert 0.3 * estimate < saved_bytes(engine, batches) < estimate


def test_a_length_that_cannot_fit_is_refused_before_any_text_is_read(tmp_path):
    options = {"model": "calm", "salience": True, "size": "tiny", "seq_len": 65536, "memory_gb": 8}
    (tmp_path / "a.jsonl").write_text("A record that reading would refuse")
    with pytest.raises(minitrain.UserError, match="needs about .* Lower dim, layers or seq_len"):
        minitrain.train(tmp_path / "a.jsonl", **options, out=tmp_path / "run")
