"""The numbers that a run reports, and the checkpoint that users get from it."""

import hashlib
import json
import math
import random
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from test_data import build

import minitrain
from minitrain import Callback, UserError
from minitrain.callbacks.validation import Validate
from minitrain.cli.commands import main
from minitrain.diagnostics.checks import StopAt

backends = pytest.mark.parametrize("backend", ["torch", "mlx"])
SMALL = {"tokenizer": "chars", "layers": 1, "dim": 32, "seq_len": 32, "batch_size": 8, "dropout": 0}
SMALL |= {"sample_tokens": 0, "backend": "torch"}


def noise(length, seed, letters="abcdefghijklmnop"):
    return "".join(random.Random(seed).choices(letters, k=length))


def written(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def evaluations(run):
    return {record["step"]: record["valid_loss"] for record in run.metrics if "valid_loss" in record}


def steps_kept(path):
    return sorted(int(folder.name.removeprefix("step-")) for folder in path.glob("checkpoints/step-*"))


def card(folder):
    rows = (line.strip("| ").split(" | ") for line in (folder / "README.md").read_text().splitlines())
    return {row[0]: row[1] for row in rows if len(row) == 2}


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


@pytest.fixture(scope="module")
def memorising(tmp_path_factory):
    """Options for a run that learns its little text by heart, and so gets worse on other text."""
    folder = tmp_path_factory.mktemp("noise")
    data, valid = (written(folder / f"{size}.jsonl", [noise(size, size)]) for size in (600, 2000))
    return SMALL | {"data": data, "valid": valid, "steps": 80, "eval_every": 10}


@pytest.fixture(scope="module")
def overfitted(memorising, tmp_path_factory):
    return minitrain.train(**memorising, out=tmp_path_factory.mktemp("runs") / "overfitted")


@pytest.fixture(scope="module")
def two_topics(tmp_path_factory):
    """Records sorted by topic: one with a single bit for each letter, and one with four."""
    texts = [noise(100, seed, "ab") for seed in range(2000)] + [noise(100, seed) for seed in range(2000)]
    return written(tmp_path_factory.mktemp("topics") / "sorted.jsonl", texts)


# The curve


@backends
def test_every_point_estimates_the_loss_on_all_the_held_out_text(two_topics, tmp_path, backend):
    run = minitrain.train(two_topics, **SMALL | {"backend": backend}, steps=60, eval_every=20, out=tmp_path)
    whole = run.evaluate()["loss"]
    assert math.log(2) + 0.7 < whole < math.log(16) - 0.7
    assert list(evaluations(run).values()) == pytest.approx([whole] * 3, abs=0.2)


@backends
def test_the_curve_starts_before_the_first_update(tiny, tmp_path, backend):
    options = tiny | {"backend": backend, "log_every": 5}
    early_loss = minitrain.train(**options, out=tmp_path, callbacks=[StopAt(2)]).evaluate()["loss"]
    run = minitrain.train(resume=True, out=tmp_path)
    initial = run.metrics[0]["initial_valid_loss"]
    assert initial == pytest.approx(math.log(run.saved.arch.vocab_size), abs=0.1)
    assert initial > early_loss > run.metrics[-1]["valid_loss"]
    assert [record["step"] for record in run.metrics if record["loss"]] == [5, 10]
    assert json.loads((tmp_path / "summary.json").read_text())["initial_valid_loss"] == initial
    assert run.plot().axes[0].lines[1].get_xydata()[0].tolist() == [0, initial]


def test_a_short_run_scores_a_sample_at_its_end_too(two_topics, tmp_path):
    run = minitrain.train(two_topics, **SMALL, valid_fraction=0.5, steps=20, eval_every=10, out=tmp_path)
    middle, last = (record for record in run.metrics if "valid_loss" in record)
    whole = run.evaluate()
    assert middle["valid_tokens"] < last["valid_tokens"] < whole["tokens"] / 10
    assert last["valid_loss"] == pytest.approx(whole["loss"], abs=0.05)
    drawn = run.plot().axes[0].lines[1].get_ydata()  # the line stays on one sample, so it has no jump
    assert list(drawn[1:]) == [middle["valid_loss"], last["valid_sample_loss"]]


def test_a_long_evaluation_shows_progress(overfitted, memorising, monkeypatch, capsys):
    from tqdm import tqdm

    def at_once(**style):
        return tqdm(mininterval=0, **style)

    monkeypatch.setattr("minitrain.evaluation.texts.progress", at_once)
    monkeypatch.setattr("minitrain.callbacks.validation.progress", at_once)
    overfitted.evaluate()
    assert "Evaluating: 100%" in capsys.readouterr().err
    minitrain.train(**memorising | {"steps": 1}, out=overfitted.path.parent / "brief")
    assert "Evaluating: 100%" in capsys.readouterr().err


def test_held_out_text_is_a_sample_of_many_books_and_not_their_licence(tmp_path):
    """Each book has letters of its own, so a held-out token tells where it is from."""
    (tmp_path / "books").mkdir()
    licence = "".join(noise(60, line, "XYZ ") + "\n" for line in range(100))
    alphabets = ["ab", "cd", "ef", "gh", "ij", "kl", "mn", "op"]
    for letters in alphabets:
        lines = "".join(noise(60, line, letters) + "\n" for line in range(1200))
        (tmp_path / "books" / f"{letters}.txt").write_text(lines + licence)

    class Count(Callback):
        def before_fit(self, trainer):
            corpus = next(callback.corpus for callback in trainer.callbacks if hasattr(callback, "corpus"))
            for rows in corpus.validation_rows(32, 128)["books"]:
                self.seen = Counter(corpus.tokenizer.decode(rows["ids"].ravel().tolist()))

    minitrain.train(tmp_path / "books", **SMALL, steps=1, out=tmp_path / "run", callbacks=[count := Count()])
    shares = [sum(count.seen[letter] for letter in letters) / count.seen.total() for letters in [*alphabets, "XYZ"]]
    assert all(0.04 < share < 0.25 for share in shares[:-1]) and shares[-1] < 0.02


def test_resuming_after_the_validation_text_changed_is_refused(tiny, tmp_path):
    valid = tmp_path / "valid.txt"
    valid.write_text("The cat sees a red hat.\n")
    run = minitrain.train(**tiny, valid=valid, out=tmp_path / "run", callbacks=[StopAt(5)])
    valid.write_text("A dog hides the old boat.\n")
    with pytest.raises(UserError, match="validation text differs"):
        minitrain.train(resume=True, out=run.path)
    with pytest.raises(UserError, match="text has changed"):
        run.evaluate()


# The best checkpoint


def test_the_best_is_the_best_on_all_topics(tmp_path):
    """The run gets worse on the first topic of `valid`, and much better on the second."""
    trained = written(tmp_path / "train.jsonl", [noise(300, 0, "abcd"), "wxyzzyxxw" * 300])
    valid = [noise(4200, 1, "abcd"), "wxyzzyxxw" * 3000]
    options = SMALL | {"steps": 60, "eval_every": 4, "save_every": 4, "keep": 20}
    run = minitrain.train(trained, valid=written(tmp_path / "valid.jsonl", valid), **options, out=tmp_path / "run")
    losses = {step: minitrain.load(run.path, checkpoint=step).evaluate()["loss"] for step in steps_kept(run.path)[::2]}
    assert minitrain.load(run.path, checkpoint="best").evaluate()["loss"] < min(losses.values()) + 0.01


def test_an_overfitted_run_gives_its_best_and_says_so(overfitted, memorising, tmp_path, capsys):
    losses, path = evaluations(overfitted), overfitted.path
    best = min(losses, key=losses.get)
    assert losses[best] < losses[80] - 0.5
    assert overfitted.evaluate(memorising["valid"])["loss"] == pytest.approx(losses[best], abs=1e-4)
    summary = json.loads((path / "summary.json").read_text())
    assert (summary["best_step"], summary["best_valid_loss"]) == (best, losses[best])
    assert f"best: step {best}" in legend(overfitted.plot())

    capsys.readouterr()
    generate = ["generate", path, "--prompt", "", "--max-tokens", 3]
    for command in (generate, ["eval", path], ["export", path, "--out", tmp_path / "hf"]):
        assert main([*map(str, command)]) == 0
        assert f"Using the best checkpoint, step {best} " in capsys.readouterr().err
    assert card(tmp_path / "hf")["step"] == str(best)
    assert float(card(tmp_path / "hf")["valid_loss"]) == pytest.approx(losses[best], abs=1e-4)
    options = {"valid": memorising["valid"], "seq_len": 32, "steps": 1, "sample_tokens": 0, "out": tmp_path / "next"}
    further = minitrain.train(memorising["data"], init_from=path, **options)
    assert further.metrics[0]["initial_valid_loss"] == pytest.approx(losses[best], abs=1e-4)


@pytest.mark.parametrize("lora", [False, True])
def test_fine_tuning_that_only_harms_gives_the_model_that_it_began_with(overfitted, memorising, tmp_path, capsys, lora):
    options = {"valid": memorising["valid"], "init_from": overfitted.path, "lora": lora, "lr": 0.01, "steps": 30}
    options |= {"eval_every": 10, "save_every": 5, "sample_tokens": 0, "backend": "torch", "out": tmp_path / "run"}
    minitrain.train({"data": ["ab" * 300]}, **options, callbacks=[StopAt(15)])
    run = minitrain.train({"data": ["ab" * 300]}, resume=True, out=tmp_path / "run")
    said = capsys.readouterr().err
    assert "The best checkpoint is step 0, from before training" in said and "validation loss worse" in said
    before = overfitted.evaluate(memorising["valid"])["loss"]
    exported = minitrain.load(run.export(tmp_path / "hf"))
    assert run.step == 0 and exported.evaluate(memorising["valid"])["loss"] == pytest.approx(before, abs=1e-4)
    assert minitrain.load(run.path, checkpoint="last").evaluate()["loss"] > before + 0.03
    assert "best: step 0" in legend(run.plot())


@pytest.mark.parametrize("held, loss, step", [(30, 2.01, 5), (30, 2.2, 0), (2, 2.2, 5), (2, 3.0, 0)])
def test_a_few_examples_must_be_much_worse_to_undo_a_fine_tune(tmp_path, held, loss, step):
    records = [{"prompt": f"{n}", "completion": "c"} for n in range(40)]
    validate = Validate(build(records[held:], valid=records[:held]), 8, None, 1, tmp_path, pretrained=True)
    validate.best = {"step": 0, "loss": 2.0}
    validate.compare(SimpleNamespace(step=5), loss)
    assert validate.best["step"] == step


def test_checkpoint_chooses_another(overfitted, tmp_path, capsys):
    losses, path = evaluations(overfitted), overfitted.path
    best = min(losses, key=losses.get)
    for choice, step in (("last", 80), ("best", best), (80, 80), (best, best)):
        assert minitrain.load(path, checkpoint=choice).step == step
        assert main(["eval", str(path), "--checkpoint", str(choice)]) == 0
        assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(losses[step], abs=1e-4)
    for name, choice, message in [
        (path, 7, f"no checkpoint at step 7. Its steps are {best}, 80"),
        (path, "first", "best, last or a step"),
        (path, True, "best, last or a step"),
        (path / "checkpoints" / "step-000080", "best", "not a run's folder"),
        (overfitted.export(tmp_path / "hf"), "last", "not a run's folder"),
    ]:
        with pytest.raises(UserError, match=message):
            minitrain.load(name, checkpoint=choice)


def test_without_its_best_checkpoint_a_run_gives_its_last(overfitted, tmp_path, capsys):
    copy = shutil.copytree(overfitted.path, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / f"step-{overfitted.step:06}")
    assert minitrain.load(copy).step == 80 and "missing or damaged" in capsys.readouterr().err


def test_a_branch_has_a_best_of_its_own(memorising, tmp_path):
    trunk = minitrain.train(**memorising, out=tmp_path / "trunk", callbacks=[StopAt(35)])
    branch = minitrain.train(resume_from=trunk.path, out=tmp_path / "branch")
    assert trunk.step < 35 and branch.step == 40


@backends
def test_patience_ends_a_run_that_no_longer_improves(memorising, tmp_path, backend):
    options = memorising | {"backend": backend, "patience": 2}
    minitrain.train(**options, out=tmp_path, callbacks=[StopAt(25)])
    run = minitrain.train(resume=True, out=tmp_path)
    last = run.metrics[-1]["step"]
    assert run.finished and last == run.step + 20 < 80
    assert minitrain.train(resume=True, out=tmp_path).metrics[-1]["step"] == last


def rewrite_as_format_1(folder, best):
    manifest = json.loads((folder / "checkpoint.json").read_text())
    del manifest["checksum"]
    manifest |= {"version": 1, "callbacks": {"Validate": best, "Save": manifest["callbacks"]["saving"]}}
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    older = [{name: value for name, value in r.items() if not name.startswith(("best_", "initial_"))} for r in records]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in older))
    manifest["files"]["metrics.jsonl"] = hashlib.sha256((folder / "metrics.jsonl").read_bytes()).hexdigest()
    checksum = hashlib.sha256((json.dumps(manifest, indent=1) + "\n").encode()).hexdigest()
    (folder / "checkpoint.json").write_text(json.dumps(manifest | {"checksum": checksum}))


@pytest.mark.parametrize(("backend", "stored_loss"), [("torch", 0.0), ("mlx", 99.0)])
def test_the_best_of_format_1_is_scored_again(memorising, tmp_path, backend, stored_loss):
    run = minitrain.train(**memorising | {"backend": backend}, out=tmp_path, callbacks=[StopAt(65)])
    best, loss = run.step, evaluations(run)[run.step]
    rewrite_as_format_1(tmp_path / "checkpoints" / "step-000065", {"step": best, "loss": stored_loss})
    resumed = minitrain.train(resume=True, out=tmp_path)
    assert resumed.step == best and resumed.metrics[-1]["best_valid_loss"] == pytest.approx(loss, abs=1e-4)


def test_a_finished_run_of_format_1_gives_its_best_if_all_was_scored(overfitted, tmp_path):
    copy = shutil.copytree(overfitted.path, tmp_path / "copy")
    rewrite_as_format_1(copy / "checkpoints" / "step-000080", {"step": overfitted.step, "loss": 0.0})
    assert minitrain.load(copy).step == overfitted.step < 80


def test_another_sample_on_resuming_scores_the_best_again(memorising, tmp_path):
    run = minitrain.train(**memorising, eval_tokens=32, out=tmp_path, callbacks=[StopAt(65)])
    on_one_row = evaluations(run)[run.step]
    resumed = minitrain.train(resume=True, out=tmp_path, eval_tokens=4096)
    assert resumed.metrics[-1]["best_valid_loss"] == pytest.approx(resumed.evaluate()["loss"], abs=1e-4)
    assert resumed.metrics[-1]["best_valid_loss"] != on_one_row


# One score


@pytest.mark.parametrize(("backend", "packing"), [("torch", "packed"), ("mlx", "documents")])
def test_a_model_and_a_text_have_one_score(tiny, tmp_path, backend, packing):
    options = {"backend": backend, "packing": packing, "seq_len": 64, "steps": 20}
    run = minitrain.train(**tiny | options, out=tmp_path / "run")
    texts = ["The cat sees a red hat.\n", "A dog.\n", "My aunt paints the old boat.\nZoë finds seven apples.\n"]
    folder, found = run.export(tmp_path / "hf"), run.evaluate(texts)
    assert (found["seq_len"], found["packed"], found["cross_document_attention"]) == (64, False, False)
    assert run.evaluate(texts[::-1]) == pytest.approx(found, rel=1e-5)
    assert minitrain.load(folder, backend=backend).evaluate(texts) == pytest.approx(found, rel=1e-5)

    theirs, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), run.saved.tokenizer
    documents = [torch.tensor([[tokenizer.eos_id, *tokenizer.encode(text), tokenizer.eos_id]]) for text in texts]
    total = sum(theirs(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    assert found["loss"] == pytest.approx(total / found["tokens"], rel=1e-4)


def test_a_fine_tune_at_a_shorter_length_scores_as_its_export(overfitted, memorising, tmp_path):
    options = {"init_from": overfitted.path, "seq_len": 8, "steps": 1, "sample_tokens": 0}
    run = minitrain.train(memorising["valid"], **options, out=tmp_path / "run")
    exported = minitrain.load(run.export(tmp_path / "hf"))
    assert run.evaluate(memorising["data"]) == pytest.approx(exported.evaluate(memorising["data"]), rel=1e-5)


def test_limit_limits_an_evaluation(overfitted):
    assert overfitted.evaluate([noise(10, seed) for seed in range(50)], limit=3)["bytes"] == 30


def test_eval_alone_scores_the_held_out_text(tiny, tmp_path, capsys):
    books = shutil.copytree(tiny["data"], tmp_path / "books")
    run = minitrain.train(**tiny | {"data": books}, out=tmp_path / "run")
    capsys.readouterr()
    assert main(["eval", str(run.path)]) == 0
    found, last = json.loads(capsys.readouterr().out), run.metrics[-1]
    assert found["tokens"] == last["valid_tokens"] and found["loss"] == pytest.approx(last["valid_loss"], abs=1e-4)

    (books / "00.txt").unlink()
    on_objects = minitrain.train([noise(3000, 0)], **SMALL, steps=1, out=tmp_path / "objects")
    exported = minitrain.load(run.export(tmp_path / "hf"))
    for model, message in ((run, "text has changed"), (on_objects, "Python object"), (exported, "Name the text")):
        with pytest.raises(UserError, match=message):
            model.evaluate()


# Divergence


@backends
@pytest.mark.parametrize(("lr", "steps"), [(1e6, 12), (1e6, 1), (30, 12)])
def test_a_run_that_blows_up_is_an_error_and_does_not_export(tiny, tmp_path, backend, lr, steps, capsys):
    with pytest.raises(UserError, match="diverged"):
        minitrain.train(**tiny | {"backend": backend, "steps": steps, "log_every": 100}, lr=lr, out=tmp_path / "run")
    for out in ("hf", "model.gguf"):
        assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / out)]) == 2
        assert "diverged" in capsys.readouterr().err and not (tmp_path / out).exists()
    with pytest.raises(UserError, match="diverged"):
        minitrain.train(resume=True, out=tmp_path / "run")


# The model that a `Run` holds


@backends
def test_a_loaded_model_is_in_evaluation_mode(tiny, tmp_path, backend):
    minitrain.train(**tiny | {"dropout": 0.2}, out=tmp_path)
    model = minitrain.load(tmp_path, backend=backend).model
    ids = model.B.array(np.arange(8, dtype=np.int32)[None])
    first, second = (model.B.numpy(model.logits(ids)) for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_the_model_card_describes_the_weights_that_it_holds(tiny, tmp_path):
    class Crash(Callback):
        def before_update(self, trainer):
            if trainer.step == 8:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        minitrain.train(**tiny, save_every=5, out=tmp_path / "run", callbacks=[Crash()])
    facts = card(minitrain.load(tmp_path / "run").export(tmp_path / "hf"))
    assert (facts["step"], facts["tokens"]) == ("5", str(5 * 8 * 16)) and "valid_loss" not in facts


@backends
def test_a_run_follows_its_folder(tiny, tmp_path, backend):
    text = ["The cat sees a red hat.\n"]
    kept = minitrain.train(**tiny | {"backend": backend}, out=tmp_path, callbacks=[StopAt(2)])
    before = kept.evaluate(text)["loss"]
    assert not kept.finished and kept.model is kept.model
    resumed = minitrain.train(resume=True, out=tmp_path)
    assert kept.finished and kept.evaluate(text)["loss"] == resumed.evaluate(text)["loss"] < before


# Options that were idle or misread


def test_a_growing_batch_announces_the_passes_that_it_makes(tmp_path):
    options = SMALL | {"data": [noise(6000, 0)], "dropout": None, "epochs": 8, "batch_size": 2, "dim": 64}
    constant, growing = (minitrain.plan(**options, final_batch_size=size) for size in (None, 32))
    run = minitrain.train(**options, final_batch_size=32, out=tmp_path)
    (source,) = run.metrics[-1]["sources"].values()
    assert growing["passes"] == pytest.approx(source["passes"], abs=0.1)
    assert growing["passes"] == pytest.approx(constant["passes"], abs=0.2)
    assert run.config["dropout"] > 0


def test_hash_rows_is_not_ignored_with_init_from(tiny, tmp_path):
    first = minitrain.train(**tiny | {"steps": 1}, model="sprint", hash_rows=64, out=tmp_path / "first")
    with pytest.raises(UserError, match="hash_rows"):
        minitrain.train(tiny["data"], init_from=first.path, hash_rows=128, steps=1, out=tmp_path / "second")
