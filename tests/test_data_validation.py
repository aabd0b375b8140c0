"""The validation split is typical, within its cap and unseen, and a resumed run has the same one."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from distributed_helpers import StopAt
from test_data import NUMBERED, build, held_out, trained_on
from test_data_folders import fill

import minitrain
from minitrain.data import formats
from minitrain.messages import UserError


def book(name, lines):
    """Each line says where it is from."""
    rng = random.Random(name)
    return "".join(f"{name} {number} é{rng.getrandbits(160):040x}\n" for number in range(lines))


def scored(corpus):
    """The text of each validation document."""
    shards = [text.shard for text in corpus.validation.values()]
    return [
        bytes(shard.tokens[start + 1 : stop].astype(np.uint8)).decode()
        for shard in shards
        for start, stop in zip(shard.starts, shard.starts[1:])
    ]


def lines_of(documents):
    return [line for document in documents for line in document.splitlines()]


@pytest.mark.parametrize("sources", [1, 2])
def test_novels_give_passages_from_all_through_most_of_them_within_the_cap(monkeypatch, sources):
    monkeypatch.setattr("minitrain.data.holdout.HELD_BYTES", 50_000)
    books = [book(f"book{number}", 200 + 20 * number) for number in range(40)]
    corpus = build([{"data": books[index::sources]} for index in range(sources)])
    lines = lines_of(scored(corpus))
    assert 40_000 < sum(text.bytes for text in corpus.validation.values()) <= 50_000
    assert sorted(lines + lines_of(trained_on(corpus))) == sorted(lines_of(books))  # cut between lines, nothing lost
    by_book = Counter(line.split()[0] for line in lines)
    assert len(by_book) > 35 and max(by_book.values()) < 0.08 * len(lines)
    places = [int(line.split()[1]) / (200 + 20 * int(line.split()[0][4:])) for line in lines]
    assert np.histogram(places, 4, (0, 1))[0].min() > 0.15 * len(lines)


def test_one_file_is_sampled_all_through_however_it_is_read(tmp_path, monkeypatch):
    text = book("only", 3000)
    expected = build({"data": [text]})
    numbers = [int(line.split()[1]) for line in lines_of(scored(expected))]
    assert np.histogram(numbers, 4, (0, 3000))[0].min() > 0.15 * len(numbers)
    monkeypatch.setattr(formats, "BLOCK", 999)
    in_blocks = build(fill(tmp_path, {"a.txt": text}) / "a.txt", cache_dir=tmp_path / "cache")
    assert (scored(in_blocks), trained_on(in_blocks)) == (scored(expected), trained_on(expected))


LICENCE = book("licence", 330)


@pytest.mark.parametrize("as_sources", [False, True])
def test_a_licence_in_every_book_is_not_scored(capsys, as_sources):
    books = [book(f"book{number}", 1000) + LICENCE for number in range(8)]
    corpus = build([{"data": [text]} for text in books] if as_sources else {"data": books})
    lines = lines_of(scored(corpus))
    assert {line.split()[0] for line in lines} >= {f"book{number}" for number in range(8)}
    assert len(lines) > 300 and sum("licence" in line for line in lines) <= 0.01 * len(lines)
    assert "of passages that are also trained on" in capsys.readouterr().err


def test_a_footer_of_short_documents_is_not_scored_even_if_rewrapped():
    footer = book("footer", 5)
    pages = [book(f"page{number}", 8) + footer.replace("\n", " ", number % 5) for number in range(200)]
    held = scored(build({"data": pages}))
    assert len(held) == 10 and all(len(text) > 250 and any(page.startswith(text) for page in pages) for text in held)
    assert "footer" not in "".join(held)


def test_text_that_only_repeats_itself_is_kept_with_a_warning(capsys):
    assert build({"data": ["All work and no play. " * 500]}).validation["texts"].bytes == 550
    assert "all of its validation text is also trained on" in capsys.readouterr().err


@pytest.mark.parametrize("packing", ["packed", "padded"])
def test_a_few_rows_come_from_all_over_the_text_and_are_always_the_same(packing):
    topics = {"data": [letter * 15 for letter in "abcd" for _ in range(50)]}
    corpus = build(NUMBERED, valid=[topics, {"data": ["z" * 15] * 50}], packing=packing)

    def letters(blocks):
        return "".join(chr(id) for block in blocks for id in block["targets"][:, 0])

    assert [letters(corpus.validation["texts"].rows(16, 8)) for _ in range(2)] == ["aabbccdd"] * 2
    assert [letters(blocks) for blocks in corpus.validation_rows(16, 10).values()] == ["aabbccdd", "zz"]
    assert [len(letters(blocks)) for blocks in corpus.validation_rows(16).values()] == [200, 50]


def test_resuming_refuses_changed_validation_text_but_not_moved(tmp_path):
    fill(tmp_path, {"a.txt": "Some words", "moved.txt": "Some words", "changed.txt": "Some wordz"})
    state = build(NUMBERED, valid=tmp_path / "a.txt").stream(8, 0).state(5)
    build(NUMBERED, valid=tmp_path / "moved.txt").stream(8, 0).restore(state)
    with pytest.raises(UserError, match="validation text differs.*init_from"):
        build(NUMBERED, valid=tmp_path / "changed.txt").stream(8, 0).restore(state)


BOOKS = {"a.txt": book("a", 500), "z.txt": book("z", 500)}
# A folder, and what version 0.1.0 stored for it: the hash of its text, its documents and its training characters.
FORMAT_1 = {
    "same": ({"a.json": json.dumps(NUMBERED)}, ("b6dd0219a2c17f98a33ca0a14c56f270", 100, 1795), None),
    "split": (BOOKS, ("3e3e819116aeb13ae718b2849392cabc", 2, 45390), "another validation split"),
    "keys": (BOOKS | {"id_rsa": "A key"}, ("026d13d4dc29e3723fa81f6635c76735", 3, 45395), "key files"),
    "wrapper": (
        BOOKS | {"w.json": '{"content": "About", "data": [{"text": "a"}]}'},
        ("2f11ef120f4b192a69897ecc01b68c38", 3, 45395),
        "read differently",
    ),
    "tsv": (
        BOOKS | {"w.tsv": 'id\ttext\n1\t"a\n2\tb\n3\tc"\n'},
        ("8238aea19eddac00abd729c83d106765", 3, 45399),
        "read differently",
    ),
}


def old_state(stream, text, documents, characters):
    source = {"name": "books", "text": text, "number of documents": documents}
    source |= {"number of training characters": characters, "weight": None, "repeat": 0, "prompt masking": False}
    rules = {"seq_len": 8, "seed": 0, "packing": "packed", "stop": "all", "tokenizer": stream.description["tokenizer"]}
    return {"description": rules | {"sources": [source]}, "readers": [None]}


def test_documents_that_are_also_in_valid_are_not_trained_on(tmp_path, capsys):
    books = fill(tmp_path / "books", {"a.txt": BOOKS["a.txt"], "test/z.txt": BOOKS["z.txt"]})
    corpus = build(books, valid=books / "test")
    assert (trained_on(corpus), held_out(corpus)) == ([BOOKS["a.txt"]], [BOOKS["z.txt"]])
    assert "Not training on 1 document of books" in capsys.readouterr().err
    stream = corpus.stream(8, 0)
    stream.restore(old_state(stream, *FORMAT_1["split"][1]))
    assert "also in `valid` are left out" in capsys.readouterr().err
    assert trained_on(build(books, valid=books)) == [*BOOKS.values()]
    assert "all of books is also in `valid`" in capsys.readouterr().err


def test_a_source_that_lies_wholly_in_valid_is_not_trained_on(tmp_path, capsys):
    fill(tmp_path, BOOKS)
    paths = [tmp_path / "z.txt", tmp_path / "a.txt"]  # as `--data *.txt --valid z.txt` gives
    corpus = build(paths, valid=tmp_path / "z.txt", weights=[1, 2])
    assert (trained_on(corpus), held_out(corpus)) == ([BOOKS["a.txt"]], [BOOKS["z.txt"]])
    assert "Not training on z.txt" in capsys.readouterr().err
    old = build(paths, valid={"data": ["v"]}, weights=[1, 2]).stream(8, 0).state(5)
    del old["description"]["version"], old["description"]["validation text"]
    corpus.stream(8, 0).restore(old)
    assert "z.txt, which is also in `valid`, is left out" in capsys.readouterr().err


@pytest.mark.parametrize("data, valid", [(["z.txt", "a.txt"], "z.txt"), (["a.txt"], ".")])
def test_a_run_whose_data_and_valid_overlap_scores_unseen_text_and_resumes(tiny, tmp_path, capsys, data, valid):
    books = fill(tmp_path / "books", BOOKS)
    options = tiny | {"data": [books / name for name in data], "valid": books / valid, "weights": [1] * len(data)}
    minitrain.train(**options, out=tmp_path / "run", callbacks=[StopAt(5)])
    run = minitrain.train(resume=True, out=tmp_path / "run")
    assert "Validation loss" in capsys.readouterr().err
    assert run.metrics[-1]["valid_tokens"] == run.evaluate()["tokens"] == len(BOOKS["z.txt"]) + 1


def test_passages_of_valid_that_are_trained_on_are_not_scored_unless_they_are_few(tiny, tmp_path):
    few = BOOKS["z.txt"] + BOOKS["a.txt"][:999]
    fill(tmp_path, BOOKS | {"few.txt": few, "half.txt": BOOKS["z.txt"] + BOOKS["a.txt"]})
    assert scored(build(tmp_path / "a.txt", valid=tmp_path / "few.txt")) == [few]
    (text,) = scored(build(tmp_path / "a.txt", valid=tmp_path / "half.txt"))
    assert text.startswith(BOOKS["z.txt"][:-200]) and len(text) < len(BOOKS["z.txt"]) + 200
    run = minitrain.train(**tiny | {"data": tmp_path / "a.txt"}, valid=tmp_path / "half.txt", out=tmp_path / "run")
    assert run.metrics[-1]["valid_tokens"] == run.evaluate()["tokens"] == len(text) + 1


@pytest.mark.parametrize("data, valid", [(NUMBERED, NUMBERED), ([BOOKS["a.txt"]], [BOOKS["a.txt"][-3000:]])])
def test_a_loss_on_the_training_text_is_not_called_a_validation_loss(tiny, tmp_path, capsys, data, valid):
    minitrain.train(**tiny | {"data": data, "valid": valid}, out=tmp_path)
    said = capsys.readouterr().err
    assert "Loss on text that was trained on" in said and "Validation loss" not in said


@pytest.mark.parametrize("case", FORMAT_1)
def test_a_run_of_format_1_goes_on_with_the_right_text_and_says_so_once(tmp_path, capsys, case):
    files, stored, revision = FORMAT_1[case]
    stream = build(fill(tmp_path / "books", files)).stream(8, 0)
    stream.restore(old_state(stream, *stored))
    assert stream.revised == bool(revision)
    stream.restore(stream.state(5))
    notices = [line for line in capsys.readouterr().err.splitlines() if "earlier version" in line]
    assert [revision in line for line in notices] == ([True] if revision else [])


@pytest.mark.parametrize("case", ["same", "split", "keys"])
def test_a_run_of_format_1_still_refuses_changed_text(tmp_path, case):
    files, stored, _ = FORMAT_1[case]
    changed = {name: text.replace("7", "8", 1) for name, text in files.items()}
    stream = build(fill(tmp_path / "books", changed)).stream(8, 0)
    with pytest.raises(UserError, match="text of books differs"):
        stream.restore(old_state(stream, *stored))
