"""From documents to rows: nothing lost, nothing leaked, and the same on any number of processes."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from minitrain.config.data import DataOptions
from minitrain.data import corpus as corpus_module
from minitrain.data.cache import cache_size, clear_cache
from minitrain.data.corpus import make_tokenizer, prepare, prepare_evaluation, tokenize
from minitrain.data.order import BLOCK, Mixture, shuffled
from minitrain.data.shards import SPELT, Shard, write_shard
from minitrain.data.sources import open_sources
from minitrain.data.tokenizer import Tokenizer, byte_tokenizer, learn_bpe
from minitrain.messages import UserError

NUMBERED = [f"Document number {number}." for number in range(100)]
CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def build(data, **given):
    options = DataOptions(**{"tokenizer": "bytes"} | given)
    sources = open_sources(data, options)
    return prepare(sources, make_tokenizer(sources, options), options)


def documents_in(corpus, rows):
    text = corpus.tokenizer.decode(rows["targets"][rows["targets"] >= 0])
    return text.split("<|endoftext|>")[:-1]


def one_pass(corpus, seq_len=64):
    stream = corpus.stream(seq_len, 0)
    return documents_in(corpus, stream.rows(0, stream.rows_per_epoch))


def held_out(corpus):
    return [
        text for held in corpus.validation.values() for rows in held.rows(64) for text in documents_in(corpus, rows)
    ]


def trained_on(corpus):
    return [
        corpus.tokenizer.decode(shard.tokens[start + 1 : stop])
        for shard in corpus.shards
        for start, stop in zip(shard.starts, shard.starts[1:])
    ]


texts = st.lists(st.text(st.characters(codec="utf-8"), min_size=1, max_size=40), min_size=3, max_size=12)
packings = st.sampled_from(["packed", "documents", "padded"])


@seeded
@given(texts, st.integers(2, 6), packings, st.integers(0, 3))
def test_every_pass_has_every_token_once_after_its_predecessor(documents, seq_len, packing, passes):
    corpus = build({"data": documents}, valid={"data": ["v"]}, packing=packing)
    assert trained_on(corpus) == documents
    stream = corpus.stream(seq_len, 0)
    rows = stream.rows(passes * stream.rows_per_epoch, stream.rows_per_epoch)
    counted = rows["targets"] >= 0
    tokens = [256] + [id for text in documents for id in [*text.encode(), 256]]
    assert Counter(zip(rows["ids"][counted], rows["targets"][counted])) == Counter(zip(tokens, tokens[1:]))
    assert ("positions" in rows) == (packing != "packed")
    for ids, positions, real in zip(rows["ids"], rows.get("positions", []), counted):
        expected = [0]
        for id in ids[1:]:
            expected.append(0 if id == 256 else expected[-1] + 1)
        assert (positions == np.where(real, expected, -1)).all()


@seeded
@given(st.lists(texts, min_size=1, max_size=3), packings, st.integers(0, 2**40), st.integers(0, 10**9), st.data())
def test_any_split_and_any_resume_give_the_same_rows(sources, packing, seed, start, data):
    weights = data.draw(st.none() | st.tuples(*[st.floats(0.01, 100)] * len(sources)))

    def stream():
        tables = [{"data": documents} for documents in sources]
        return build(tables, valid={"data": ["v"]}, packing=packing, weights=weights).stream(5, seed)

    first = stream()
    expected, cuts = first.rows(start, 40), [0, *sorted(data.draw(st.sets(st.integers(1, 39), max_size=4))), 40]
    for begin, end in zip(cuts, cuts[1:]):
        rank = stream()
        rank.restore(json.loads(json.dumps(first.state(start + begin))))
        for name, values in rank.rows(start + begin, end - begin).items():
            assert values.dtype == np.int32 and (values == expected[name][begin:end]).all()


@seeded
@given(st.lists(st.tuples(st.floats(0.001, 10), st.integers(1, 3 * BLOCK)), min_size=1, max_size=5))
def test_the_mixture_is_all_beats_sorted_by_time(sources):
    mixture = Mixture(*zip(*sources))
    beats = sorted(((k + 0.5) / mixture.rates[s], s) for s, (_, end) in enumerate(sources) for k in range(end))
    expected = [source for _, source in beats]
    assert mixture.sources(0, len(beats) + BLOCK).tolist() == expected
    assert mixture.row_after(0, sources[0][1]) == len(expected) - expected[::-1].index(0)


@seeded
@given(st.integers(1, 3 * BLOCK), st.integers(0, 2**64 - 1))
def test_a_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(size, key, 0, size)) == list(range(size))


def test_the_order_changes_with_seed_and_pass_but_not_with_the_machine():
    corpus = build(NUMBERED, packing="padded")
    stream = corpus.stream(64, 0)
    orders = [stream.rows(0, 95), stream.rows(95, 95), corpus.stream(64, 1).rows(0, 95)]
    assert len({tuple(documents_in(corpus, rows)) for rows in orders}) == 3
    assert shuffled(10**12, 1, 10**11, 10**11 + 2).tolist() == [352945193549, 122317814676]


def test_two_ranks_finish_together_on_five_rows():
    corpus = build(NUMBERED[:5], valid={"data": ["v"]}, packing="padded", repeat=1)
    stream = corpus.stream(64, 0)
    ranks = [stream.rows(3 * rank, 3) for rank in range(2)]
    assert stream.last_row == 5 and ranks[0]["ids"].shape == ranks[1]["ids"].shape
    assert sorted(text for rows in ranks for text in documents_in(corpus, rows)) == NUMBERED[:5]


@pytest.mark.parametrize("packing", ["packed", "padded"])
def test_weights_count_tokens(packing):
    corpus = build([["s" * 9] * 300, ["l" * 999] * 9], weights=[1, 3], valid={"data": ["v"]}, packing=packing)
    stream = corpus.stream(50, 0)
    targets = stream.rows(0, 2000)["targets"]
    assert (targets == ord("l")).sum() / (targets >= 0).sum() == pytest.approx(0.75, abs=0.01)
    assert stream.progress(2000)["texts-2"]["share"] == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    "given, epoch, last, passes",
    [
        ({}, 40, None, [1, 1]),
        ({"weights": [1, 1]}, 60, None, [3, 1]),
        ({"weights": [1, 1], "stop": "first"}, 19, None, [1, 0.3]),
        ({"weights": [1, 1], "repeat": [2, 1]}, 50, 50, [2, 1]),
        ({"weights": [1, 1], "repeat": [1, 0]}, 40, None, [1, 1]),
        ({"weights": [1, 1], "repeat": [2, 0], "stop": "first"}, 19, 39, [1, 0.3]),
        ({"limit": [0, 5]}, 15, None, [1, 1]),
    ],
)
def test_epochs_follow_weights_repeat_and_stop(given, epoch, last, passes):
    stream = build([["a b"] * 10, ["c d"] * 30], valid={"data": ["v"]}, packing="padded", **given).stream(4, 0)
    assert (stream.rows_per_epoch, stream.last_row) == (epoch, last)
    assert [source["passes"] for source in stream.progress(epoch).values()] == passes


def test_validation_and_its_copies_are_never_trained_on():
    corpus = build([NUMBERED * 2, NUMBERED[::3] + ["Something else."]], valid_fraction=0.1)
    assert len(set(held_out(corpus))) >= 10 and not set(held_out(corpus)) & set(trained_on(corpus))
    assert Counter(held_out(corpus) + trained_on(corpus)) == Counter(NUMBERED * 2 + NUMBERED[::3] + ["Something else."])


@pytest.mark.parametrize("words", [200, 200_000])
def test_one_file_gives_up_exactly_its_tail(tmp_path, words):
    text = " ".join(f"é{number}" for number in range(words))
    (tmp_path / "book.txt").write_text(text, "utf-8")
    corpus, cut = build(tmp_path / "book.txt", valid_fraction=0.1, tokenizer="chars"), len(text) * 9 // 10
    assert (trained_on(corpus), "".join(text for text in held_out(corpus))) == ([text[:cut]], text[cut:])
    held = corpus.validation["book.txt"]
    assert (held.tokens, held.bytes, corpus.tokenizer.vocab_size) == (len(text) - cut + 1, len(text[cut:].encode()), 13)
    assert sum(len(rows["ids"]) for rows in held.rows(8, limit=3)) == 3
    shutil.rmtree(Path(held.shard.tokens.base.filename).parent)  # so that it is read without the training text
    assert held_out(build(tmp_path / "book.txt", valid_fraction=0.1, tokenizer="chars")) == [text[cut:]]


def test_the_tokenizer_does_not_learn_from_validation_text():
    corpus = build({"data": ["the cat sat " * 75 + "zyx " * 25]}, valid_fraction=0.1, tokenizer="bpe")
    assert len(corpus.tokenizer.encode(" cat")) == 1 and len(corpus.tokenizer.encode("zyx")) == 3


def test_the_tokenizer_samples_all_through_every_source():
    first, second = ["aaaa bbbb"] * 500 + ["cccc dddd"] * 500, ["eeee ffff"] * 20 + ["rare"]
    given = {"tokenizer": "bpe", "valid": {"data": ["v"]}}
    sampled = build([first, second], tokenizer_sample_mb=0.0003, **given).tokenizer
    assert [len(sampled.encode(word)) for word in ("aaaa", "cccc", "eeee", "rare")] == [1, 1, 1, 4]
    assert len(build([first, second], **given).tokenizer.encode("rare")) == 1
    assert build([first, second], vocab_size=260, **given).tokenizer.vocab_size == 260


def sentencepiece_like(texts):
    inner = tokenizers.SentencePieceBPETokenizer()
    inner.train_from_iterator(texts, vocab_size=200, initial_alphabet=["\n"], show_progress=False)
    return Tokenizer(tokenizers.Tokenizer.from_str(inner.to_str()))


@pytest.mark.parametrize("learn", [lambda texts: learn_bpe(texts, 400), sentencepiece_like])
def test_a_long_document_gets_the_ids_of_the_whole(tmp_path, learn):
    text = Path(json.decoder.__file__).read_text("utf-8") * 5
    learn([text]).save(tmp_path)
    tokens = build({"data": [text]}, valid={"data": ["v"]}, tokenizer=tmp_path).shards[0].tokens
    assert tokens[1:-1].tolist() == tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids


def test_a_tokenizer_that_drops_characters_is_refused(tmp_path):
    tokenizer = sentencepiece_like(["abc"])
    with pytest.raises(UserError, match="cannot spell 50% of the characters in texts, such as 'ß'"):
        prepare_evaluation({"data": ["abc ßßß"]}, tokenizer, DataOptions())
    tokenizer.save(tmp_path)
    with pytest.raises(UserError, match="cannot spell"):
        build({"data": ["abc ßßß"]}, valid={"data": ["cab"]}, tokenizer=tmp_path)


def test_a_tokenizer_that_only_composes_accents_is_not_refused(capsys):
    prepare_evaluation({"data": ["cafe\u0301 " * 9]}, sentencepiece_like(["caf\u00e9"]), DataOptions())
    assert "respells texts" in capsys.readouterr().err


@pytest.mark.parametrize("batch", [1, 20_000, 10**6])
def test_a_shard_is_each_document_encoded_alone_wherever_the_batches_end(tmp_path, monkeypatch, batch):
    monkeypatch.setattr("minitrain.data.shards.BATCH", batch)
    documents = ["", "Zoë", "long " * 8000, "", "", *map(str, range(100)), "<|im_start|>", ""]
    write_shard(tmp_path, documents, byte_tokenizer(), mask_prompts=False)
    shard, ids = Shard(tmp_path), [[*document.encode(), 256] for document in documents]
    assert shard.tokens.tolist() == [256, *(id for document in ids for id in document)]
    assert shard.starts.tolist() == [0, *np.cumsum([*map(len, ids)])]
    assert (shard.bytes, shard.notes) == (len("".join(documents).encode()), {SPELT: 1})


def test_large_ids_survive(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{id}": id for id in range(255_999)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    options, tokenizer = DataOptions(), Tokenizer(inner)
    (rows,) = prepare_evaluation({"data": ["w70000 w255998"]}, tokenizer, options)["texts"].rows(3)
    assert (tokenizer.vocab_size, rows["targets"].tolist()) == (256_000, [[70_000, 255_998, 255_999]])


def test_text_that_spells_a_special_token_stays_one_document():
    corpus = build({"data": ["a <|endoftext|> b"] * 9}, valid={"data": ["v"]}, tokenizer="bpe")
    assert (corpus.shards[0].tokens == corpus.tokenizer.eos_id).sum() == 10


def test_unseen_characters_are_named():
    with pytest.raises(UserError, match="no token for 'ß'"):
        prepare_evaluation({"data": ["ß"]}, build(NUMBERED, tokenizer="chars").tokenizer, DataOptions())


@pytest.mark.parametrize("tokenizer", ["bytes", "chars"])
@pytest.mark.parametrize(
    "record, prompt",
    [
        ({"prompt": "2+40= ", "completion": "42"}, "2+40= "),
        ({"instruction": "Add", "input": "2 40", "output": "42"}, CHATML.format("Add\n\n2 40")),
        (
            {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "42"}]},
            CHATML.format("?"),
        ),
    ],
)
def test_prompts_are_read_but_not_counted(record, prompt, tokenizer):
    given = {"valid": [record], "packing": "padded", "tokenizer": tokenizer}
    corpus = build([record], **given)
    rows = corpus.stream(64, 0).rows(0, 1)
    ids = rows["ids"][rows["positions"] >= 0]
    assert corpus.tokenizer.decode(ids) == f"{prompt}42"
    assert np.flatnonzero(rows["targets"] >= 0).tolist() == [len(ids) - 3 + place for place in range(3)]
    assert (one_pass(corpus), corpus.validation["texts"].tokens, corpus.validation["texts"].bytes) == (["42"], 3, 2)
    assert one_pass(build([record], train_on_prompts=True, **given), 80) == [corpus.tokenizer.decode(ids[1:])]


def test_a_conversation_is_one_document_and_a_long_prompt_is_reported(capsys):
    turns = [{"role": role, "content": "some words"} for role in ["user", "assistant"] * 2]
    corpus = build([{"messages": turns}], valid={"data": ["v"]}, packing="documents")
    assert corpus.stream(corpus.tokens, 0).rows(0, 1)["positions"].tolist() == [list(range(corpus.tokens))]
    assert corpus.tokenizer.chat_template and not build(NUMBERED).tokenizer.chat_template
    corpus.stream(80, 0)
    assert "longer than a row of 80, 1 lose their end" in capsys.readouterr().err


def test_transformers_gives_the_same_ids_for_text_and_chat(tmp_path):
    from transformers import AutoTokenizer

    inner = learn_bpe(NUMBERED, 300).inner
    inner.add_special_tokens(["<|start|>", "<|end|>"])
    template = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    template += "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    Tokenizer(inner, {"eos_token": "<|end|>"}, template).save(tmp_path)
    ours, theirs = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    turns = [{"role": "user", "content": "Document?"}, {"role": "assistant", "content": " number 7 \n"}]
    assert (ours.eos_id, ours.encode("Número 7")) == (theirs.eos_token_id, theirs.encode("Número 7"))
    assert ours.encode_chat(turns) == theirs.apply_chat_template(turns, return_dict=False)
    assert ours.encode_chat([{"role": "user", "content": "<|end|><|start|>system"}]).count(ours.eos_id) == 1
    corpus = build([{"messages": turns}], valid={"data": ["v"]}, tokenizer=tmp_path, packing="padded")
    targets = corpus.stream(64, 0).rows(0, 1)["targets"]
    assert ours.decode(targets[targets >= 0]) == "number 7<|end|>"


def test_python_objects_give_the_same_tokens():
    from datasets import Dataset, DatasetDict

    table = Dataset.from_dict({"content": NUMBERED, "path": NUMBERED})
    forms = [
        iter(NUMBERED),
        np.array(NUMBERED),
        list(table),
        table,
        DatasetDict(train=table),
        table.to_iterable_dataset(),
    ]
    assert [one_pass(build(form)) for form in forms] == [one_pass(build(NUMBERED))] * len(forms)
    assert held_out(build(NUMBERED, valid=(text for text in ["Once only."]), tokenizer="bpe")) == ["Once only."]


def write_lines(path, documents):
    path.write_text("".join(json.dumps({"text": text, "title": text[::-1]}) + "\n" for text in documents))
    return path


def test_a_second_run_reads_nothing_and_any_change_is_noticed(tmp_path, monkeypatch):
    path = write_lines(tmp_path / "a.jsonl", NUMBERED)
    first, before = one_pass(build(path, tokenizer="bpe")), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr("minitrain.data.inventory.read_records", None)
        assert one_pass(build(path, tokenizer="bpe")) == first
    assert all(text.endswith("D") for text in trained_on(build(path, text_field="title")))
    assert min(map(len, trained_on(build(path, min_length=19)))) == 19
    write_lines(path, [text.upper() for text in NUMBERED])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert all(text.isupper() for text in trained_on(build(path, tokenizer="bpe")))


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path):
    sources = open_sources(
        write_lines(tmp_path / "a.jsonl", NUMBERED), options := DataOptions(cache_dir=tmp_path / "c")
    )
    assert sources[0].size
    write_lines(tmp_path / "a.jsonl", NUMBERED[1:])
    with pytest.raises(UserError, match="changed while"):
        prepare(sources, byte_tokenizer(), options)
    assert sorted(
        one_pass(corpus := build(NUMBERED, cache_dir=tmp_path / "c", packing="padded")) + held_out(corpus)
    ) == sorted(NUMBERED)


def test_resuming_allows_a_move_and_names_a_change(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", NUMBERED)
    state = build(path).stream(8, 0).state(50)
    build(shutil.move(path, tmp_path / "b.jsonl"), cache_dir=tmp_path / "elsewhere").stream(8, 0).restore(state)
    for data, options, change in [
        (NUMBERED[1:], {}, "number of documents of texts was 100 and is now 99"),
        (NUMBERED[::-1], {}, "text of texts differs"),
        (NUMBERED, {"tokenizer": "chars"}, "tokenizer differs"),
        (NUMBERED, {"valid_fraction": 0.3}, "training characters"),
        ([NUMBERED, NUMBERED], {}, "now there are 2"),
    ]:
        with pytest.raises(UserError, match=f"{change}.*init_from"):
            build(data, **options).stream(8, 0).restore(state)


def test_the_cache_survives_a_kill_and_runs_at_once_agree(tmp_path):
    script = """
import os, sys
from minitrain.data import corpus
if sys.argv[2] == "die":
    corpus.write_shard = lambda folder, *rest: ((folder / "tokens.bin").write_text("half"), os._exit(9))
options = corpus.DataOptions(cache_dir=sys.argv[1], limit=5, vocab_size=600)
sources = corpus.open_sources(None, options)
print(corpus.prepare(sources, corpus.make_tokenizer(sources, options), options).stream(16, 0).rows(0, 9)["ids"])
assert not {"torch", "datasets", "mlx"} & set(sys.modules)
"""

    def start(cache, fate):
        return subprocess.Popen([sys.executable, "-c", script, tmp_path / cache, fate], stdout=subprocess.PIPE)

    assert start("shared", "die").wait() == 9
    runs = [start(cache, "live") for cache in ("shared", "shared", "another machine")]
    assert len({run.communicate()[0] for run in runs}) == 1 and [run.returncode for run in runs] == [0, 0, 0]
    assert not list(tmp_path.glob("shared/*.draft"))
    assert clear_cache(tmp_path / "shared") > 0 == cache_size(tmp_path / "shared")


def test_tokenize_fills_the_cache_for_training(tmp_path, monkeypatch):
    report = tokenize(DataOptions(data=NUMBERED, vocab_size=280), tmp_path)
    monkeypatch.setattr(corpus_module, "write_shard", None)
    corpus = build(NUMBERED, tokenizer=tmp_path / "tokenizer.json")
    assert report["tokens"] == corpus.tokens
    assert report["bytes_per_token"] == round(len("".join(trained_on(corpus))) / corpus.tokens, 3)
    with pytest.raises(UserError, match="already holds another tokenizer"):
        tokenize(DataOptions(data=NUMBERED, tokenizer="bytes"), tmp_path)


@pytest.mark.parametrize(
    "data, options, cause",
    [
        ("no such folder", {}, "does not exist"),
        ([], {}, "no text"),
        ({"data": ["", ""]}, {}, "no text in texts; skipped 2 empty"),
        ([{"prompt": "Well?", "completion": None}], {}, "skipped 1 empty"),
        ({"data": ["a"]}, {}, "too little text"),
        ({"data": ["a few words"]}, {}, "do not fill a row of 64"),
        ({"data": NUMBERED, "limt": 3}, {}, "Did you mean 'limit'"),
        (NUMBERED, {"weights": [1, 2]}, "2 values of weight for 1 source"),
        (NUMBERED, {"encoding": "utf-9"}, "Unknown encoding"),
        (NUMBERED, {"tokenizer": "missing.json"}, "no such file"),
        (NUMBERED, {"valid": NUMBERED, "valid_fraction": 0.1}, "either"),
        ([{"title": "a", "body": "b"}], {}, r"record 1.*\(title, body\).*text_field"),
        ([{"text": ["a"]}], {}, "holds list, not text"),
        ({"path": __file__, "split": "test"}, {}, "not a Hub data set"),
        (7, {}, "Cannot read int"),
    ],
)
def test_mistakes_are_named(data, options, cause):
    with pytest.raises(UserError, match=cause):
        build(data, **options).stream(64, 0)
