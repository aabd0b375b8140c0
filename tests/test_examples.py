"""Fine-tuning data as people publish it, in rows that keep each example whole."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from chat_tokenizers import TEMPLATES, reference_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from test_data import build

import minitrain
from minitrain.api.preview import marked
from minitrain.cli.commands import main
from minitrain.config.config import Config
from minitrain.data.tokenizer import byte_tokenizer
from minitrain.inference.generation import encode_prompt
from minitrain.messages import UserError
from minitrain.planning.examples import example_batch

BRIEF = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token if m.role == 'assistant' else ' ' }}"
BRIEF += "{% endfor %}{{ 'a:' if add_generation_prompt }}"
SMALL = {"tokenizer": "bytes", "layers": 1, "dim": 32, "sample_tokens": 0, "backend": "torch", "dropout": 0}


def turns(*contents, roles=("user", "assistant")):
    return [{"role": roles[place % 2], "content": content} for place, content in enumerate(contents)]


def shown(data, template=BRIEF, **options):
    examples = minitrain.preview(data, 9, tokenizer="bytes", chat_template=template, **options)
    return [marked(example, byte_tokenizer(), "[", "]").replace("<|endoftext|>", "$") for example in examples]


def sums(count, system=None):
    records = [{"question": f"{n} + {n}{' + 0' * (n % 7)}?", "answer": f"{2 * n}{'!' * (n % 5)}"} for n in range(count)]
    return [record | {"system": system} for record in records] if system else records


@pytest.mark.parametrize(
    "record, wanted",
    [
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": "S"},
            "s:S u:Q a:[A$]",
        ),
        (
            {"messages": turns([{"type": "text", "text": "Q"}], [{"type": "text", "value": "A"}, {"text": "B"}])},
            "u:Q a:[AB$]",
        ),
        ({"instruction": "Q", "context": "C", "response": "A"}, "u:Q\n\nC a:[A$]"),
        ({"Question": "Q", "Answer": 42}, "u:Q a:[42$]"),
        ({"instruction": "Q", "output": "A", "system": "S", "history": [["P", "B"]]}, "s:S u:P a:B$u:Q a:[A$]"),
        ({"prompt": turns("P", "B", "Q"), "completion": [{"role": "assistant", "content": "A"}]}, "u:P a:B$u:Q a:[A$]"),
        ({"prompt": "1+1=", "completion": "2"}, "1+1=[2$]"),
        (
            {"messages": [*turns("P"), {"role": "assistant", "content": "B", "weight": 0}, *turns("Q", "A")]},
            "u:P a:B$u:Q a:[A$]",
        ),
        ({"messages": turns("P", "", "Q", "A")}, "u:P a:$u:Q a:[A$]"),
        ({"text": "T", "question": "Q", "answer": "A"}, "$[T$]"),
        ({"instruction": "Q", "output": "A", "chosen": "B", "rejected": "C"}, "u:Q a:[A$]"),
    ],
)
def test_each_form_is_read(record, wanted):
    assert shown([record]) == [wanted]


def test_tool_calls_are_the_same_in_every_form_and_file(tmp_path):
    function = {"name": "add", "arguments": {"a": 1}}
    tool = {"name": "add", "description": "Adds"}
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": function | {"arguments": '{"a": 1}'}}]}
    openai = {"messages": [*turns("Q"), call], "tools": [{"type": "function", "function": tool}]}
    sharegpt = {
        "conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": json.dumps(function)}]
    }
    parts = {
        "messages": turns("Q", [{"type": "tool_call", "value": json.dumps(function)}]),
        "tools": json.dumps(openai["tools"]),
    }
    (wanted,) = shown([openai], "chatml")
    assert '"Adds"' in wanted and wanted.endswith(f"[<tool_call>\n{json.dumps(function)}\n</tool_call>$]\n")
    assert shown([sharegpt | {"tools": json.dumps([tool])}, parts], "chatml") == [wanted] * 2
    other = openai | {"tools": [{"type": "function", "function": {"name": "add", "strict": True}}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([openai, other]), tmp_path / "a.parquet")
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([openai, map(json.dumps, openai.values())])
    (tmp_path / "a.json").write_text(json.dumps({"conversations": [openai]}))
    assert [shown(tmp_path / name, "chatml")[0] for name in ("a.parquet", "a.csv", "a.json")] == [wanted] * 3
    with pytest.raises(UserError, match="record 1: the chat template cannot be used on this example: it does not show"):
        shown([openai], TEMPLATES["smollm2"])


def test_what_is_not_learnt_is_counted_and_unused_fields_are_named(tmp_path, capsys):
    records = [
        {"messages": turns("Q", answer), "label": label}
        for answer, label in [("Good", True), ("Bad", False), ("", True)]
    ]
    weighed = [*turns("P"), {"role": "assistant", "content": "Bad", "weight": 0}, *turns("Q", "Fine")]
    records = [record | {"id": 1, "source": "web"} for record in [*records, {"messages": weighed, "label": True}]]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "kto.parquet")
    corpus = build(tmp_path / "kto.parquet", valid={"data": ["v"]})
    tokens = corpus.shards[0].tokens[1:]
    assert corpus.tokenizer.decode(tokens[tokens >= 0]) == "Good<|endoftext|>Fine<|endoftext|>"
    said = capsys.readouterr().err
    assert "skipped 1 with a false `label`, 1 empty" in said and "not learnt: 1 with weight 0" in said
    assert said.count("Unused fields") == 1 and "Unused fields: id, source\n" in said


def test_reasoning_that_a_template_leaves_out_is_counted(capsys):
    record = {"question": "Q", "reasoning": "Add them", "answer": "A"}
    assert shown([record]) == ["u:Q a:[A$]"] and "leaves out the reasoning of 1 answer" in capsys.readouterr().err
    assert (
        "[<think>\nAdd them\n</think>\n\nA$]" in shown([record], "chatml")[0]
        and "leaves out" not in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    "record, options, cause",
    [
        ({"conversations": turns("P", "B", "Q"), "chosen": "A", "rejected": "C"}, {}, "--fields response=chosen"),
        ({"messages": turns("Q", "A"), "images": ["a.jpg"]}, {}, "text alone"),
        ({"messages": turns([{"type": "image_url", "value": "a.jpg"}], "A")}, {}, "text alone"),
        ({"messages": [*turns("Q"), {"role": "assistant", "content": "A", "weight": 0.5}]}, {}, "must be 0 or 1"),
        ({"messages": turns("Q", "A", roles=("user", "robot"))}, {}, "one has `robot`"),
        ({"question": "Q", "answer": "A", "label": 2}, {}, "so a class.*--fields label="),
        ({"frage": "Q", "antwort": "A"}, {}, r"\(frage, antwort\).*`fields`"),
        ({"frage": "Q", "antwort": "A"}, {"fields": {"frage": "question"}}, "'frage' is not one of ours"),
        ({"question": "Q", "answer": "A", "sys": "S"}, {"fields": {"system": "sis"}}, "only answer, question, sys"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(record, options, cause):
    with pytest.raises(UserError, match=cause):
        shown([record], **options)


def test_fields_maps_any_other_form_also_on_the_command_line(tmp_path, capsys):
    pair = {"conversations": turns("P", "B", "Q"), "chosen": {"from": "gpt", "value": "A"}, "rejected": "C"}
    assert shown([pair], fields={"response": "chosen"}) == ["u:P a:B$u:Q a:[A$]"]
    (tmp_path / "a.csv").write_text("Frage;Antwort;label\nWer?;Ich.;0\nWo?;Hier.;2\n")
    fields = ["--fields", "question=Frage", "answer=Antwort", "label="]
    assert main(["preview", "--data", str(tmp_path / "a.csv"), "--examples", "1", "--tokenizer", "bytes", *fields]) == 0
    printed = capsys.readouterr().out
    assert "Wer?<|im_end|>\n<|im_start|>assistant\n⟦Ich.<|endoftext|>⟧" in printed and "Wo?" not in printed


def test_rendered_chats_get_a_warning_and_an_option(tmp_path, capsys):
    theirs = reference_tokenizer("sentencepiece", TEMPLATES["llama3"])
    theirs.save_pretrained(tmp_path)
    records = [{"text": theirs.apply_chat_template(turns("Q", "A"), tokenize=False)}]
    build(records, valid={"data": ["v"]}, tokenizer=tmp_path)
    assert "special tokens are spelt out in 1 text" in capsys.readouterr().err
    (example,) = minitrain.preview(records, tokenizer=tmp_path, rendered=True)
    assert example["ids"] == theirs.apply_chat_template(turns("Q", "A"), return_dict=False)
    assert all(example["counted"][1:]) and "spelt" not in capsys.readouterr().err


@pytest.mark.parametrize("packing", ["packed", "documents", "padded"])
def test_training_evaluation_and_generation_start_with_the_same_bos(packing, tmp_path):
    theirs = reference_tokenizer("sentencepiece", TEMPLATES["llama3"])
    theirs.save_pretrained(tmp_path)
    cases = [("Otters swim.", "Otters swim."), ({"prompt": "Otters", "completion": " swim."}, "Otters")]
    for record, prompt in [*cases, ({"question": "Otters?", "answer": "Swim."}, turns("Otters?"))]:
        corpus = build({"data": [record] * 20}, valid={"data": [record]}, tokenizer=tmp_path, packing=packing)
        wanted = encode_prompt(corpus.tokenizer, prompt)
        assert wanted[0] == theirs.bos_token_id != wanted[1]
        training = corpus.layouts(64)[0].take(np.arange(1))
        for rows in training, next(corpus.validation["texts"].rows(64)):
            assert rows["ids"][0, : len(wanted)].tolist() == wanted
        assert minitrain.preview({"data": [record]}, tokenizer=tmp_path)[0]["ids"][: len(wanted)] == wanted


def examples_in(rows):
    "The inputs and targets of each example, with its row's prefix before it."
    found = []
    for row, positions in enumerate(rows["positions"]):
        shared = rows["shared"][row] if "shared" in rows else 0
        assert positions[:shared].tolist() == list(range(shared)) and (rows["targets"][row, :shared] == -1).all()
        starts = np.flatnonzero(positions == shared)
        for start, stop in zip(starts, [*starts[1:], (positions >= 0).sum()]):
            places = [*range(shared), *range(start, stop)]
            assert positions[places].tolist() == list(range(len(places)))
            found.append((tuple(rows["ids"][row, places]), tuple(rows["targets"][row, places])))
    return found


def as_rows(example):
    ids, counted = np.array(example["ids"]), np.array(example["counted"])
    stop = np.flatnonzero(counted)[-1]
    return tuple(ids[:stop]), tuple(np.where(counted, ids, -1)[1 : stop + 1])


words = st.text("ab", min_size=1, max_size=12)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(["Be very brief. "] * 3 + [""]), words, words), min_size=1, max_size=30),
    st.integers(40, 99),
    st.booleans(),
    st.integers(0, 3),
)
def test_every_pass_has_every_example_once_and_whole(parts, seq_len, share, passes):
    records = [{"prompt": system + question, "completion": answer} for system, question, answer in parts]
    stream = build(records, valid={"data": ["v"]}, share_prefix=share).stream(seq_len, 0)
    rows = stream.rows(passes * stream.rows_per_epoch, stream.rows_per_epoch)
    assert Counter(examples_in(rows)) == Counter(map(as_rows, minitrain.preview(records, 99, tokenizer="bytes")))


def test_a_prefix_stands_once_in_a_row_and_passes_have_other_neighbours():
    def corpus(share):
        return build(sums(300, "You add numbers. " * 6), valid={"data": ["v"]}, share_prefix=share)

    plain, sharing = corpus(False).stream(600, 0), corpus(True).stream(600, 0)
    count = sharing.rows_per_epoch
    assert count < plain.rows_per_epoch / 2
    assert set(sharing.rows(0, count)["shared"]) == {
        len(f"<|im_start|>system\n{'You add numbers. ' * 6}<|im_end|>\n<|im_start|>user\n")
    }
    first, second = ({row.tobytes() for row in sharing.rows(start, count)["ids"]} for start in (0, count))
    assert len(first & second) < count / 10


class Rows(minitrain.Callback):
    def after_fit(self, trainer):
        self.per_pass = trainer.stream.rows_per_epoch
        self.rows = trainer.stream.rows(0, self.per_pass)


@pytest.mark.parametrize("packing", ["packed", "padded"])
def test_the_defaults_follow_the_examples(packing, tmp_path):
    records, seen = sums(200), Rows()
    run = minitrain.train(
        records, valid=sums(203)[200:], packing=packing, epochs=1, callbacks=[seen], out=tmp_path, **SMALL
    )
    assert Counter(examples_in(seen.rows)) == Counter(map(as_rows, minitrain.preview(records, 200, tokenizer="bytes")))
    assert (seen.rows["positions"] < 0).mean() < 0.05 and 20 <= run.config["steps"] <= 32


def test_sharing_the_prefix_changes_no_loss(tmp_path):
    options = SMALL | {
        "valid": sums(20, "You add numbers."),
        "steps": 1,
        "batch_size": 30,
        "seq_len": 600,
        "log_every": 1,
    }
    runs = [
        minitrain.train(
            sums(20, "You add numbers."), repeat=1, share_prefix=share, out=tmp_path / str(share), **options
        )
        for share in (None, False)
    ]
    assert [run.config["share_prefix"] for run in runs] == [True, False]
    for name in "loss", "valid_loss":
        assert runs[0].metrics[-1][name] == pytest.approx(runs[1].metrics[-1][name], rel=1e-3)


def test_fine_tuning_takes_whole_passes_resumes_and_is_evaluated_on_every_answer(tmp_path, capsys):
    class Stop(minitrain.Callback):
        def after_update(self, trainer):
            trainer.stop = trainer.step == 20

    base = minitrain.train(sums(9), steps=1, seq_len=700, out=tmp_path / "base", **SMALL)
    records, seen = sums(40, "You add numbers."), Rows()
    options = {"init_from": base.path, "sample_tokens": 4, "backend": "torch"}
    run = minitrain.train(records, callbacks=[seen], out=tmp_path / "a", **options)
    assert run.config["steps"] == -(-3 * seen.per_pass // run.config["batch_size"]) > 30
    assert f" tokens (before training, {run.metrics[0]['initial_valid_loss']:.4f})" in capsys.readouterr().err
    minitrain.train(records, callbacks=[Stop()], out=tmp_path / "b", **options)
    resumed = minitrain.train(records, resume=True, out=tmp_path / "b")
    assert resumed.metrics[-1]["valid_loss"] == run.metrics[-1]["valid_loss"]
    longer = [*sums(5), {"question": "Why? " * 100, "answer": "So."}]
    together, apart = run.evaluate(longer), [run.evaluate([record]) for record in longer]
    assert together["tokens"] == sum(len(record["answer"]) + 1 for record in longer)
    assert together["loss"] * together["tokens"] == pytest.approx(sum(one["loss"] * one["tokens"] for one in apart))


def test_examples_that_cannot_fit_are_counted_and_no_answer_lacks_its_question(capsys):
    records = [{"prompt": "p" * prompt, "completion": "c" * answer} for prompt, answer in [(3, 2), (3, 20), (20, 2)]]
    corpus = build(records, valid={"data": ["v"]})
    rows = corpus.stream(10, 0).rows(0, 2)
    assert sorted(corpus.tokenizer.decode(ids) for ids, _ in examples_in(rows)) == ["pppcc", "pppccccccc"]
    assert "row of 10, 1 lose their end, and 1 are left out" in capsys.readouterr().err
    with pytest.raises(UserError, match="Every prompt in texts is longer than a row of 2. A `seq_len` of 23"):
        corpus.stream(2, 0)


@pytest.mark.parametrize("short, whole", [(30, True), (300, False)])
def test_a_giant_is_disregarded_only_if_it_is_under_one_in_a_hundred(short, whole):
    corpus = build([*sums(short), {"prompt": "p", "completion": "c" * 5000}], valid={"data": ["v"]})
    assert (example_batch(corpus, Config(), None, 1)[0] > 5000) == whole


def test_many_examples_lose_their_end_only_to_a_seq_len_that_was_given():
    records = [{"prompt": f"{n}", "completion": "c" * (200 if n < 3 else 20)} for n in range(20)]
    corpus = build(records, valid={"data": ["v"]})
    with pytest.raises(UserError, match="3 of the 20 examples in texts are longer than the 64 tokens"):
        example_batch(corpus, Config(), 64, 1)
    assert example_batch(corpus, Config(seq_len=64), 64, 1)[0] == 64
    assert example_batch(build(records[2:], valid={"data": ["v"]}), Config(), 64, 1)[0] == 64


@pytest.mark.parametrize("apart", [False, True])
def test_examples_mix_with_plain_text(apart, tmp_path):
    texts, records, seen = [f"Story {n}. " * 40 for n in range(9)], sums(30), Rows()
    data = [{"data": texts}, {"data": records}] if apart else {"data": texts + records}
    minitrain.train(data, valid={"data": ["v"]}, steps=2, callbacks=[seen], out=tmp_path, **SMALL)
    assert set(map(as_rows, minitrain.preview(records, 30, tokenizer="bytes"))) <= set(examples_in(seen.rows))
    assert (seen.rows["targets"] == ord("S")).sum() >= 9 * 40


def test_a_stream_of_examples_keeps_them_whole():
    from datasets import Dataset

    records = sums(120, "You add numbers.")
    table = Dataset.from_list(records).to_iterable_dataset()
    stream = build(table, valid={"data": ["v"]}, shard_mb=0.001, repeat=1, share_prefix=True).stream(300, 0)
    found = examples_in(stream.rows(0, 100))
    stream.close()
    assert Counter(found) == Counter(map(as_rows, minitrain.preview(records, 120, tokenizer="bytes")))


def test_a_run_of_format_1_goes_on_with_whole_examples_and_its_own_template(tmp_path, capsys):
    fixtures, seen = Path(__file__).parent / "fixtures", Rows()
    shutil.copytree(fixtures / "chats-v1", tmp_path / "checkpoints" / "step-000002")
    run = minitrain.train(fixtures / "chats.jsonl", resume=True, callbacks=[seen], out=tmp_path)
    assert run.finished and run.metrics[-1]["step"] == 4
    texts = [run.saved.tokenizer.decode(ids) for ids, _ in examples_in(seen.rows)]
    assert len(texts) > 10 and all(text.startswith("User:\nTwice") and "\nAssistant:\n" in text for text in texts)
    minitrain.train(fixtures / "chats.jsonl", resume=True, out=tmp_path)
    assert capsys.readouterr().err.count("are kept whole") == 1
