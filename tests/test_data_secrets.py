"""A key is not trained on, wherever it stands, and text that only speaks of keys is."""

import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from test_data import NUMBERED, build
from test_data_folders import KEY, NOISE, STORY, fill
from test_data_validation import old_state

from minitrain.config.data import DataOptions
from minitrain.data import formats
from minitrain.data.credentials import without_keys
from minitrain.data.sources import open_sources

TOKEN = f"ghp_{NOISE[:36]}"
LONG_KEY = KEY.replace(NOISE, "\n".join([NOISE[:64]] * 50 + [NOISE[:9]]))


def tokenized(corpus):
    shards = [*corpus.shards, *(text.shard for text in corpus.validation.values())]
    return "".join(corpus.tokenizer.decode(abs(shard.tokens.astype(int))) for shard in shards)


def read(data):
    (source,) = open_sources(data, DataOptions())
    return list(source.documents(Counter()))


@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "parquet", "folder", "list", "generator"])
def test_a_record_with_a_key_is_skipped_and_its_place_named(tmp_path, capsys, form):
    texts = [*NUMBERED[:2], f"Use {TOKEN} here.", *NUMBERED[2:], KEY]
    records = [{"text": text} for text in texts]
    lines = "\n".join(map(json.dumps, records))
    table = "text\n" + "".join(f'"{text}"\n' for text in texts)
    fill(tmp_path, {"a.jsonl": lines, "a.json": json.dumps(records), "a.csv": table, "folder/a.jsonl": lines})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    given = {"folder": tmp_path / "folder", "list": records, "generator": iter(texts)}
    text = tokenized(build(given.get(form, tmp_path / f"a.{form}")))
    assert sorted(filter(None, text.split("<|endoftext|>"))) == sorted(NUMBERED)
    assert "skipped 2 document(s) with a key or an access token (first in " in capsys.readouterr().err


def test_a_key_in_any_part_of_a_chat_skips_it():
    def chat(question="Well?", **answer):
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "Yes."} | answer]}

    call = {"name": "login", "arguments": {"key": KEY}}
    assert read([chat(TOKEN), chat(content=KEY), chat(reasoning=TOKEN), chat(tool_calls=[call]), chat()])[0].place == (
        "texts, record 5"
    )


@pytest.mark.parametrize("named", [False, True])
def test_a_large_text_loses_only_the_passages_with_keys(tmp_path, capsys, named):
    before = (STORY * 200)[: formats.BLOCK - 1000]  # so that the key lies in two blocks
    fill(tmp_path, {"big.txt": before + LONG_KEY + STORY + f" {TOKEN} " + STORY})
    corpus = build(tmp_path / "big.txt" if named else tmp_path)
    assert NOISE[:9] not in tokenized(corpus) and "PRIVATE" not in tokenized(corpus)
    assert 0 < len(before + 2 * STORY) - corpus.train[0].source.size < 800
    assert "skipped 2 passage(s) with a key" in capsys.readouterr().err


@pytest.mark.parametrize("size", [7, 333, 1500])
def test_what_is_cut_does_not_depend_on_the_blocks(size):
    text = f"{TOKEN} {STORY[:999]}{LONG_KEY}{TOKEN} {STORY[:1500]}{LONG_KEY}{STORY[:700]} {TOKEN}"
    results = []
    for blocks in [text], [text[at : at + size] for at in range(0, len(text), size)]:
        cuts = []
        results.append(("".join(without_keys(blocks, lambda cuts=cuts: cuts.append(1))), len(cuts)))
    assert results[0] == results[1] and results[0][1] == 5 and NOISE[:9] not in results[0][0]


MANUALS = [
    "It starts with -----BEGIN OPENSSH PRIVATE KEY----- and ends with -----END OPENSSH PRIVATE KEY-----.",
    f"-----BEGIN PRIVATE KEY-----\n...\n-----END PRIVATE KEY-----\nFixed in commit {'0a1b2c3d4e' * 4}.",
    "Put -----BEGIN PRIVATE KEY----- in /usr/local/share/examples/certificates/private/server.",
    "Its first line is PuTTY-User-Key-File-3: ssh-rsa.",
    f"export TOKEN=ghp_{'x' * 36} or AKIAIOSFODNN7EXAMPLE",
]


def test_a_manual_that_speaks_of_keys_is_read(tmp_path):
    assert read({"data": MANUALS}) == MANUALS
    assert read(fill(tmp_path, {f"{number}.md": text for number, text in enumerate(MANUALS)})) == MANUALS


def test_a_run_of_format_1_goes_on_without_the_keys(tmp_path, capsys):
    books = fill(tmp_path / "books", {"a.json": json.dumps([*NUMBERED, TOKEN])})
    (old,) = open_sources({"path": books, "keep_secrets": True}, DataOptions())
    stream = build(books).stream(8, 0)
    stream.restore(old_state(stream, old.survey.digest, 101, 1835))
    assert "the keys in books are left out" in capsys.readouterr().err
