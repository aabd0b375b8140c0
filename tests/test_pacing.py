"""A run in `minutes`, on a clock that the test sets."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from distributed_helpers import StopAt, arrays
from hypothesis import given, settings
from hypothesis import strategies as st

import minitrain
from minitrain.callbacks import pacing
from minitrain.optim.schedules import Stretch
from minitrain.training.trainer import Callback, Clock

SECONDS = 6


@dataclass
class Machine(Callback):
    """An update takes 0.1 s at first, and `later` once a third of the time has gone."""

    later: float

    def after_update(self, trainer):
        spent = trainer.clock.spent
        spent["pretend"] += 0.1 if spent["pretend"] < SECONDS / 3 else self.later


@pytest.fixture
def timed(tiny, monkeypatch):
    monkeypatch.setattr("minitrain.planning.resolve.seconds_per_update", lambda *_: 0.1)
    monkeypatch.setattr(Clock, "training_seconds", lambda clock: clock.spent["pretend"])
    return tiny | {"steps": None, "minutes": SECONDS / 60, "layers": 1, "dropout": 0.1, "curriculum": 4}


@settings(max_examples=200, derandomize=True, database=None)
@given(planned=st.integers(1, 10**8), data=st.data())
def test_any_decisions_walk_forward_to_the_schedules_last_entry(planned, data):
    stretch, step, steps, index = Stretch(), 0, planned, 0
    for _ in range(3):
        step = data.draw(st.integers(step, steps - 1))
        steps = data.draw(st.integers(step + 1, 10**8))
        stretch = stretch.ending(step, steps, planned)
        assert index <= stretch.index_of(step) <= stretch.index_of(steps - 1) == planned - 1
        index = stretch.index_of(step)


@pytest.mark.parametrize("backend, later", [("torch", 0.1), ("torch", 0.4), ("torch", 0.04), ("mlx", 0.3)])
def test_the_run_ends_on_time_with_its_learning_rate_decayed(timed, tmp_path, backend, later):
    run = minitrain.train(**timed | {"backend": backend}, callbacks=[Machine(later)], out=tmp_path)
    last, rates = run.metrics[-1], [record["lr"] for record in run.metrics if record["step"]]
    assert run.finished and last["seconds"] == pytest.approx(SECONDS, rel=0.07)
    assert rates == sorted(rates, reverse=True) and rates[-1] < rates[0] / 30
    assert last["step"] == run.config["steps"] == pytest.approx(20 + 4 / later, rel=0.15) and last["seq_len"] == 16
    assert (len(run.config["pacing"]) == 2) == (later == 0.1)  # a steady machine has a start and an end


def test_the_decisions_repeat_the_run_and_a_resume_on_any_clock(timed, tmp_path):
    first = minitrain.train(**timed, callbacks=[Machine(0.3)], save_every=10, keep=9, out=tmp_path / "first")
    again = minitrain.train(config=first.path / "config.json", callbacks=[Machine(1)], out=tmp_path / "again")
    early = first.path / "checkpoints" / "step-000010"
    branch = minitrain.train(resume_from=early, callbacks=[Machine(0.01)], out=tmp_path / "branch")
    for run in (again, branch):
        np.testing.assert_equal(arrays(run.path), arrays(first.path))
    longer = minitrain.train(config=first.path / "config.json", steps=3, out=tmp_path / "other")
    assert longer.metrics[-1]["step"] == 3


def test_a_stopped_run_keeps_its_decisions_and_its_promise(timed, tmp_path):
    stopped = minitrain.train(**timed, callbacks=[Machine(0.2), StopAt(28)], out=tmp_path / "a")
    decided = stopped.config["pacing"]
    run = minitrain.train(resume=True, out=stopped.path, callbacks=[Machine(0.05)])
    assert len(decided) > 1 and run.config["pacing"][: len(decided)] == decided
    assert run.metrics[-1]["seconds"] == pytest.approx(SECONDS, rel=0.07)
    unbroken = minitrain.train(config=run.path / "config.json", out=tmp_path / "b")
    np.testing.assert_equal(arrays(run.path), arrays(unbroken.path))


def test_a_resume_announces_the_first_plan_and_what_has_become_of_it(timed, tmp_path, capsys):
    stopped = minitrain.train(**timed, callbacks=[Machine(0.2), StopAt(28)], out=tmp_path)
    (first,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Training: about")]
    steps = stopped.config["steps"]
    minitrain.train(resume=True, out=tmp_path, callbacks=[Machine(0.2), StopAt(29)])
    said = capsys.readouterr().err
    assert first in said and f"changed to about {steps} updates" in said


def test_a_fast_machine_stops_at_the_most_passes(timed, tmp_path, monkeypatch):
    monkeypatch.setattr("minitrain.planning.defaults.most_passes", lambda pretrained: 0.2)
    run = minitrain.train(**timed, callbacks=[Machine(0.02)], out=tmp_path)
    assert [source["passes"] for source in run.metrics[-1]["sources"].values()] == [pytest.approx(0.2, abs=0.01)]


def test_both_stages_of_calm_keep_the_time_and_can_be_repeated(timed, tmp_path, monkeypatch):
    monkeypatch.setattr("minitrain.calm.stages.seconds_per_update", lambda *_: 0.1)
    machine, follow_clock = Machine(0.3), pacing.Pace.after_update

    def after_update(pace, trainer):  # a user's callback would join only the second stage
        machine.after_update(trainer)
        follow_clock(pace, trainer)

    monkeypatch.setattr(pacing.Pace, "after_update", after_update)
    options = timed | {"model": "calm", "autoencoder_dim": 16, "latent_dim": 8, "curriculum": None}
    run = minitrain.train(**options, out=tmp_path / "a")
    seconds = [stage.metrics[-1]["seconds"] for stage in (minitrain.load(run.path / "autoencoder"), run)]
    assert sum(seconds) == pytest.approx(SECONDS, rel=0.07)
    again = minitrain.train(config=run.path / "config.json", out=tmp_path / "b")
    np.testing.assert_equal(arrays(again.path), arrays(run.path))


def test_threads_follow_the_record_and_are_given_back(tiny, tmp_path):
    class Count(Callback):
        def before_update(self, trainer):
            seen.append(torch.get_num_threads())

    seen, before = [], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        options = tiny | {"steps": 4, "device": "cpu", "pacing": ["0:4:0", "2:4:1"]}
        run = minitrain.train(**options, callbacks=[Count()], out=tmp_path)
        assert [*seen, torch.get_num_threads()] == [2, 2, 1, 1, 2]
    finally:
        torch.set_num_threads(before)
    assert json.loads((run.path / "config.json").read_bytes())["pacing"] == options["pacing"]
