"""What a fine-tuning run says of itself, and that its exports are the model that it scored."""

import json

import pytest
import transformers
from gguf import GGUFReader
from test_lora import make_base

import minitrain
from minitrain.backends.base import get_backend
from minitrain.cli.commands import main
from minitrain.inference import generation

VALID = ["The cat sees a red hat.\n"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base") / "llama")


@pytest.mark.parametrize("backend", ["torch", "mlx"])
@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_a_merged_qlora_export_has_the_held_out_loss_of_its_run(books, base, tmp_path, backend, quantize):
    options = {"steps": 6, "seq_len": 16, "batch_size": 4, "lr": 0.01, "precision": "fp32", "sample_tokens": 0}
    options |= {"init_from": base, "valid": VALID, "backend": backend, "quantize": quantize}
    trained = minitrain.train(books, out=tmp_path / "run", **options)
    exported = minitrain.load(minitrain.load(trained.path).export(tmp_path / "hf", dtype="fp32"))
    loss = exported.evaluate(VALID, packing="packed", seq_len=16)["loss"]
    assert loss == pytest.approx(trained.metrics[-1]["valid_loss"], rel=1e-5)
    on_original = minitrain.load(trained.export(tmp_path / "peft", "peft"))
    assert on_original.evaluate(VALID, packing="packed", seq_len=16)["loss"] != pytest.approx(loss, rel=1e-5)


def test_the_peak_memory_counts_the_closing_sample(tiny, tmp_path, monkeypatch):
    def hungry(*arguments):
        monkeypatch.setattr(B, "memory", lambda: memory()._replace(peak=10**12))
        return generate(*arguments)

    B = get_backend("torch")
    memory, generate = B.memory, generation.generate
    monkeypatch.setattr(generation, "generate", hungry)
    minitrain.train(**tiny | {"sample_tokens": 2}, out=tmp_path)
    assert json.loads((tmp_path / "summary.json").read_bytes())["peak_memory"] == 10**12
    assert json.loads((tmp_path / "profile.json").read_bytes())["memory"]["peak"] == 10**12


def test_plan_counts_the_adapter(books, base, capsys):
    flags = ["--data", books, "--init-from", base, "--lora-rank", 2, "--lora-targets", "q_proj", "--steps", 2]
    assert main(["plan", *map(str, flags)]) == 0
    printed, said = capsys.readouterr()
    assert json.loads(printed)["trained_parameters"] == 2 * 2 * (64 + 64)
    assert "512 of them trained" in said and "B on each device" in said


@pytest.mark.parametrize("count, said", [(3, True), (20, False)])
def test_a_loss_from_few_examples_is_called_rough(tiny, tmp_path, capsys, count, said):
    records = [{"prompt": f"{number}?", "completion": "Yes"} for number in range(60)]
    minitrain.train(**tiny | {"data": records[count:], "steps": 1}, valid=records[:count], out=tmp_path)
    assert (f"only {count} held-out examples" in capsys.readouterr().err) == said


@pytest.mark.parametrize("packing", ["padded", "packed"])
def test_an_export_starts_a_prompt_as_its_run_does(tiny, tmp_path, packing):
    run = minitrain.train(**tiny | {"packing": packing, "tokenizer": "bytes", "steps": 30}, out=tmp_path / "run")
    folder = run.export(tmp_path / "hf")
    ids = transformers.AutoTokenizer.from_pretrained(folder)("T", return_tensors="pt").input_ids
    assert ids[0].tolist() == ([256, ord("T")] if packing == "padded" else [ord("T")])
    written = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=8, do_sample=False)
    want = run.generate("T", temperature=0, max_tokens=8)
    assert run.saved.tokenizer.decode(written[0, -8:]) == want
    assert minitrain.load(folder).generate("T", temperature=0, max_tokens=8) == want
    fields = GGUFReader(run.export(tmp_path / "model.gguf")).fields
    assert fields["tokenizer.ggml.add_bos_token"].contents() == (packing == "padded")
    assert fields["tokenizer.ggml.bos_token_id"].contents() == 256
