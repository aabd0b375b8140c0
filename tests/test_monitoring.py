import json
import os
import struct
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import minitrain
from minitrain.backends.base import get_backend
from minitrain.diagnostics.checks import StopAt
from minitrain.models.architecture import architecture
from minitrain.models.decoder import Decoder
from minitrain.models.model import initialized
from minitrain.monitoring.flops import flops_per_token


def read(run, name):
    return json.loads((run.path / name).read_text())


@pytest.mark.parametrize("backend", ["torch", "mlx"])
def test_the_profile_and_the_summary_cover_a_resumed_run(tiny, tmp_path, backend):
    options = tiny | {"backend": backend, "optimizer": "lion", "log_every": 2}
    stopped = read(minitrain.train(**options, out=tmp_path, callbacks=[StopAt(5)]), "summary.json")
    assert (stopped["finished"], stopped["step"]) == (False, 5)

    run = minitrain.train(out=tmp_path, resume=True)
    summary, profile = read(run, "summary.json"), read(run, "profile.json")
    assert (summary["finished"], summary["tokens"]) == (True, 10 * 8 * 16)
    assert summary["valid_loss"] == run.metrics[-1]["valid_loss"]
    assert summary["optimizer_bytes"] == 4 * summary["parameters"]
    assert summary["samples_per_second"] == pytest.approx(10 * 8 / summary["seconds"])
    assert [step["step"] for step in profile["steps"]] == [2, 4, 6, 8, 10]
    assert [step["grad_norm"] for step in profile["steps"]] == [record["grad_norm"] for record in run.metrics]
    assert sum(2 * step["step_seconds"] for step in profile["steps"]) == pytest.approx(run.metrics[-1]["seconds"])
    assert profile["seconds"]["data"] + profile["seconds"]["compute"] == pytest.approx(summary["seconds"])
    assert all(profile["seconds"][activity] > 0 for activity in ("data", "compute", "evaluate", "save"))
    assert profile["memory"]["peak"] > 0 and profile["memory"]["active"] > 0
    assert profile["share_of_peak"] == pytest.approx(profile["model_flops"] / profile["peak_flops"])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_operations_agree_with_torchs_counter(family):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model = initialized(
        Decoder(get_backend("torch"), architecture(family, vocab_size=99, context=16, layers=2, dim=32))
    )
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.logits(torch.zeros(1, 16, dtype=torch.int32)).sum().backward()
    masked = 6 * 2 * 32 * 16  # the counter includes the half of attention that the causal mask hides
    assert flops_per_token(model, 16) == counter.get_total_flops() / 16 - masked


@pytest.mark.parametrize("backend", ["torch", "mlx"])
def test_samples_are_shown_and_change_nothing(tiny, tmp_path, capsys, backend):
    options = tiny | {"backend": backend, "dropout": 0.1, "eval_every": 3}
    quiet = minitrain.train(**options, out=tmp_path / "quiet")
    assert "Step 3:" not in capsys.readouterr().err
    shown = minitrain.train(**options | {"sample_tokens": 20}, out=tmp_path / "shown")
    assert "Step 3: " in capsys.readouterr().err
    assert [record["loss"] for record in shown.metrics] == [record["loss"] for record in quiet.metrics]


def wandb_records(path):
    """What the client wrote. The file is a LevelDB log: blocks of 32 KiB, which hold records in pieces."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()  # its service may still be writing
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def table(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.fixture
def wandb_home(tmp_path, monkeypatch):
    """Keeps the client away from the user's account and folders."""
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def test_wandb_gets_one_run_across_resumes(tiny, tmp_path, wandb_home):
    out, names = tmp_path / "run", {"wandb_project": "tests", "wandb_entity": "team", "wandb_name": "first"}
    minitrain.train(**tiny | {"sample_tokens": 10}, out=out, callbacks=[StopAt(2)])
    minitrain.train(out=out, resume=True, wandb=True, **names, callbacks=[StopAt(6)])
    (before,) = (list(wandb_records(file)) for file in out.glob("wandb/offline-run-*/*.wandb"))
    for folder in out.glob("wandb/offline-run-*"):  # the next one may start within the same second
        folder.rename(tmp_path / "before")
    run = minitrain.train(out=out, resume=True, backend="mlx")
    (after,) = (list(wandb_records(file)) for file in out.glob("wandb/offline-run-*/*.wandb"))

    opened = {(r.run.run_id, r.run.project, r.run.entity, r.run.display_name) for r in before + after if r.run.run_id}
    assert [identity[1:] for identity in opened] == [("tests", "team", "first")]
    config = table(item for record in after for item in record.config.update)
    assert (config["dim"], config["backend"]) == (32, "mlx")
    logged = [table(record.history.item) for record in before + after if record.history.item]
    assert [(line["step"], line["loss"]) for line in logged] == [(line["step"], line["loss"]) for line in run.metrics]
    assert logged[-1]["valid_loss"] == run.metrics[-1]["valid_loss"] and logged[-1]["sample"]


def test_wandb_without_a_login_is_refused_before_anything_is_written(tiny, tmp_path, wandb_home, cli):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        online = os.environ | {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        flags = ["--data", tiny["data"], "--steps", 2, "--backend", "mlx", "--wandb", "--out", tmp_path / "run"]
        result = cli("train", *flags, env=online, stdin=subprocess.DEVNULL)
        server.shutdown()
    assert result.returncode == 2 and "WANDB_MODE=offline" in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "run" / "checkpoints").exists()
