"""Hub data sets and tokenizers, through the real clients and a local server."""

import io
import json
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hub_server import Hub
from test_data import build, documents_in, held_out, one_pass

from minitrain.config.data import DataOptions
from minitrain.data import hub as hub_module
from minitrain.data.cache import disk_size
from minitrain.data.corpus import prepare_evaluation
from minitrain.data.sources import open_sources
from minitrain.data.tokenizer import Tokenizer, byte_tokenizer, learn_bpe
from minitrain.messages import UserError

TEXTS = [f"Story {number:04} is told here." for number in range(1200)]
SMALL = {"shard_mb": 0.002, "packing": "padded"}  # 84 stories a shard


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file := io.BytesIO(), row_group_size=70)
    return file.getvalue()


def publish(hub, texts=TEXTS, write=parquet):
    suffix = "parquet" if write is parquet else "jsonl"
    files = {f"data/train-{part}.{suffix}": write(texts[300 * part : 300 * part + 300]) for part in range(4)}
    return hub.publish("tales/stories", files | {f"data/test-0.{suffix}": write(["A test.", "Another."])})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("MINITRAIN_CACHE", str(tmp_path / "cache"))
    with Hub() as server:
        server.patch(monkeypatch, tmp_path / "hf")
        yield server


def all_rows(stream, start=0):
    blocks = []
    while stream.last_row is None or start < stream.last_row:
        blocks.append(stream.rows(start, 50))
        start += 50
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


@pytest.mark.parametrize("write", [parquet, json_lines])
def test_a_stream_gives_every_document_once_and_never_a_held_out_one(hub, write):
    publish(hub, TEXTS[:1120] + TEXTS[:80], write)  # the first shard comes again at the end
    corpus = build("tales/stories", repeat=1, **SMALL)
    assert corpus.tokens is None and not any("train-3" in name for name in hub.downloads)
    stream, held = corpus.stream(32, 0), held_out(corpus)
    seen = documents_in(corpus, all_rows(stream))
    stream.close()
    assert held and sorted(seen) == sorted(text for text in TEXTS[:1120] + TEXTS[:80] if text not in held)
    assert stream.last_row == len(seen) and seen[100:150] != sorted(seen[100:150])


@pytest.mark.parametrize("valid, held", [("tales/stories", 84), (TEXTS[:200], 200), (TEXTS[:1150], 1150)])
def test_a_stream_whose_start_is_in_valid_is_trained_on_from_there(hub, capsys, valid, held):
    publish(hub)
    corpus = build("tales/stories", valid=valid, repeat=2, **SMALL)
    assert not corpus.scores_training_text and "Not training on the start of stories" in capsys.readouterr().err
    stream = corpus.stream(32, 0)
    rows, state = all_rows(stream), stream.state(60)
    stream.close()
    assert held_out(corpus) == TEXTS[:held] and sorted(documents_in(corpus, rows)) == sorted(2 * TEXTS[held:])
    resumed = build([corpus.sources[0].spec], valid=valid, repeat=2, **SMALL).stream(32, 0)
    resumed.restore(state)
    assert (resumed.rows(60, 40)["ids"] == rows["ids"][60:100]).all()
    resumed.close()


def test_a_stream_that_is_all_in_valid_trains_on_its_first_shard_and_scores_the_rest(hub):
    publish(hub)
    corpus = build("tales/stories", valid=TEXTS, repeat=1, **SMALL)
    stream = corpus.stream(32, 0)
    seen = documents_in(corpus, all_rows(stream))
    stream.close()
    assert (sorted(seen), held_out(corpus)) == (TEXTS[:84], TEXTS[84:])


@pytest.mark.parametrize("write", [parquet, json_lines])
def test_resuming_elsewhere_keeps_the_commit_and_skips_what_was_read(hub, tmp_path, write):
    publish(hub, write=write)
    corpus = build("tales/stories", **SMALL)
    stream = corpus.stream(32, 0)
    expected = stream.rows(1000, 400)  # into the second pass
    state = json.loads(json.dumps(stream.state(1000)))
    stream.close()
    publish(hub, [text.upper() for text in TEXTS], write)

    resumed = build([corpus.train[0].source.spec], cache_dir=tmp_path / "other", **SMALL).stream(32, 0)
    hub.downloads.clear()
    resumed.restore(state)
    assert (resumed.rows(1000, 20)["ids"] == expected["ids"][:20]).all()
    assert not [name for name in hub.downloads if "train-1" in name]
    assert (resumed.rows(1000, 400)["ids"] == expected["ids"]).all()
    resumed.close()
    with pytest.raises(UserError, match="revision of stories.*init_from"):
        build("tales/stories", **SMALL).stream(32, 0).restore(state)


def test_a_dropped_connection_loses_and_repeats_nothing(hub, monkeypatch):
    monkeypatch.setattr("datasets.config.STREAMING_READ_MAX_RETRIES", 1)
    monkeypatch.setattr("datasets.config.STREAMING_READ_RETRY_INTERVAL", 0)
    monkeypatch.setattr(hub_module, "PAUSES", (0, 0, 0, 0))
    publish(hub, write=json_lines)
    hub.drops["data/train-2.jsonl"] = 2
    corpus = build("tales/stories", repeat=1, **SMALL)
    stream = corpus.stream(32, 0)
    assert sorted(documents_in(corpus, all_rows(stream)) + held_out(corpus)) == TEXTS
    assert hub.drops["data/train-2.jsonl"] == 0
    stream.close()


def test_a_stream_stays_within_its_disk_cap(hub, tmp_path):
    publish(hub)
    with pytest.raises(UserError, match="needs a `stream_cap_mb` of"):
        build("tales/stories", stream_cap_mb=0.001, **SMALL).stream(32, 0)
    stream = build("tales/stories", stream_cap_mb=0.03, repeat=1, **SMALL).stream(32, 0)
    all_rows(stream)
    stream.close()
    (folder,) = (tmp_path / "cache").glob("stream-*")
    assert 0 < disk_size(folder) <= 30_000 < 2 * sum(map(len, TEXTS))


def test_a_stream_mixes_with_local_text_and_drops_out_at_its_limit(hub):
    publish(hub)
    local = [f"Local {number:04} is kept here." for number in range(900)]
    corpus = build([{"path": "tales/stories", "limit": 250}, local], weights=[1, 1], repeat=1, **SMALL)
    ranks = [corpus.stream(32, 0) for _ in range(2)]
    halves = [ranks[half % 2].rows(25 * half, 25) for half in range(48)]
    seen = [text for half in halves for text in documents_in(corpus, half)]
    assert sorted(seen + held_out(corpus)) == local + TEXTS[:250]
    assert sum(text.startswith("Story") for text in seen[:200]) == 100
    assert ranks[0].last_row == ranks[1].last_row == len(seen)
    for stream in ranks:
        stream.close()


def test_without_streaming_the_length_is_known(hub):
    publish(hub)
    corpus = build("hf:tales/stories", streaming=False, **SMALL)
    assert sorted(one_pass(corpus) + held_out(corpus)) == TEXTS
    assert prepare_evaluation("tales/stories::test", byte_tokenizer(), DataOptions())["stories::test"].bytes == 15


def test_configurations_and_mistakes(hub):
    card = "---\nconfigs:\n- config_name: en\n  data_files: en.jsonl\n- config_name: de\n  data_files: de.jsonl\n---\n"
    files = {"README.md": card.encode(), "en.jsonl": json_lines(["one"]), "de.jsonl": json_lines(["eins"])}
    hub.publish("tales/words", files)
    assert open_sources("tales/words:de", DataOptions())[0].size == 4
    for name, cause in [("words:fr", "'fr' not found"), ("words:de:dev", "dev"), ("wrods", "does not exist")]:
        with pytest.raises(UserError, match=cause):
            open_sources(f"tales/{name}", DataOptions())


def test_a_tokenizer_loads_by_name(hub, tmp_path):
    tokenizer = learn_bpe(TEXTS, 300)
    tokenizer.save(tmp_path / "saved")
    files = {file.name: file.read_bytes() for file in (tmp_path / "saved").iterdir()}
    hub.publish("tales/model", files | {"chat_template.jinja": b"{{ messages[0].content }}!"}, kind="models")
    loaded = Tokenizer.load("tales/model")
    assert loaded.encode_chat([{"role": "user", "content": "Story"}]) == tokenizer.encode("Story!")
    with pytest.raises(UserError, match="Cannot load the tokenizer 'tales/none'"):
        Tokenizer.load("tales/none")


def test_a_run_on_a_stream_and_local_chats_resumes_exactly(hub, tmp_path, tiny):
    import minitrain

    def losses(out):
        return [json.loads(line)["loss"] for line in (tmp_path / out / "metrics.jsonl").read_text().splitlines()]

    publish(hub)
    (tmp_path / "sums.csv").write_text("instruction,output\n" + "".join(f"{n}+1,{n + 1}\n" for n in range(50)))
    given = {
        "data": ["tales/stories", str(tmp_path / "sums.csv")],
        "tokenizer": "bytes",
        "steps": 60,
        "seq_len": 64,
        "shard_mb": 0.001,
    }
    minitrain.train(**tiny | given, out=tmp_path / "whole", save_every=30)
    minitrain.train(resume_from=tmp_path / "whole/checkpoints/step-000030", out=tmp_path / "resumed")
    assert losses("resumed")[-30:] == losses("whole")[30:]


def test_examples_on_the_hub_are_fetched_whole_for_whole_passes(hub):
    import minitrain

    lines = "".join(json.dumps({"question": f"{n}+1?", "answer": str(n + 1)}) + "\n" for n in range(300))
    hub.publish("tales/sums", {"train.jsonl": lines.encode()})
    options = {"tokenizer": "bytes", "layers": 1, "dim": 32, "shard_mb": 0.001, "backend": "torch"}
    assert minitrain.plan("tales/sums", **options)["passes"] == pytest.approx(20, abs=0.1)


def test_a_process_that_stops_in_the_middle_of_a_stream_exits_cleanly(hub, tmp_path):
    publish(hub)
    script = f"from test_data import build; build('tales/stories', **{SMALL}).stream(32, 0).rows(200, 5)"
    environment = os.environ | hub.environment(tmp_path / "hf") | {"USE_TORCH": "0"}
    subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=os.path.dirname(__file__), check=True, timeout=120
    )


def test_data_dir_reads_one_folder_of_a_data_set(hub):
    hub.publish("big/code", {f"{name}/train.jsonl": json_lines([f"Code in {name}."]) for name in ("c", "python")})
    for name in ("c", "python"):
        (source,) = open_sources({"path": "big/code", "data_dir": name}, DataOptions())
        (again,) = open_sources(source.spec, DataOptions())
        assert list(source.documents(Counter())) == list(again.documents(Counter())) == [f"Code in {name}."]
