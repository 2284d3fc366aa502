"""`python -m fly_torch generate`, `quantize` and `perplexity`."""

import math
import re
import shutil
import subprocess
import sys

import fly_torch
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from fly_torch import _C
from fly_torch.__main__ import _main
from support import writers
from support.formats import MODEL
from torch._dynamo.utils import counters

WORDS = "the a cat dog sat ran on under mat tree and then it slept".split()  # noqa: SIM905
TEXT = "the cat sat on a mat\nand then the dog ran under a tree\nand it slept\n"


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(["?", *WORDS])}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        vocab_size=len(WORDS) + 1,
        max_position_embeddings=32,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=None,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    (folder / "LICENSE").write_text("terms")
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0, compiles=False):
        capsys.readouterr()
        arguments += ("--no-compile",) * (arguments[0] == "generate" and not compiles)
        try:
            result = _main([*map(str, arguments), "--device", "cpu"])
        except SystemExit as exit:
            result = exit.code
        output = capsys.readouterr()
        assert result == status, output.err
        return output

    verbosity = transformers.logging.get_verbosity()
    yield run
    transformers.logging.set_verbosity(verbosity)


def perplexity(output):
    return float(re.match(r"perplexity (\S+)", output.out)[1])


def expected_perplexity(model, folder, context=32):
    ids = tokenizer_of(folder)(TEXT, return_tensors="pt").input_ids
    windows = [ids[:, at : at + context] for at in range(0, ids.shape[1] - 1, context - 1)]
    total = sum(model(each, labels=each).loss.item() * (each.shape[1] - 1) for each in windows)
    return pytest.approx(math.exp(total / (ids.shape[1] - 1)), rel=1e-4)


def expected_answer(model, folder, count):
    tokenizer = tokenizer_of(folder)
    ids = tokenizer("the cat", return_tensors="pt").input_ids
    return (
        tokenizer.decode(model.generate(ids, max_new_tokens=count, do_sample=False)[0, 2:]) + "\n"
    )


def test_a_quantised_folder_is_the_packed_model(run, dense, text, tmp_path):
    folder = tmp_path / "new" / "packed"
    output = run(
        "quantize", dense, "--format", "gguf_q4_0", "--output", folder, "--skip", "lm_head"
    )
    assert "7 layers as gguf_q4_0" in output.out
    assert (folder / "LICENSE").read_text() == "terms"
    model = fly_torch.quantize_(load(dense), "gguf_q4_0", skip="lm_head")
    launches = _C.launch_count()
    output = run("perplexity", folder, "--text", text)
    assert _C.launch_count() - launches >= 7
    assert perplexity(output) == expected_perplexity(model, dense)
    assert perplexity(output) != expected_perplexity(load(dense), dense)
    assert "Scoring: 100%" in output.err
    launches = _C.launch_count()
    output = run("generate", folder, "--prompt", "the cat", "--max-new-tokens", 6)
    assert _C.launch_count() - launches >= 6 * 7
    assert output.out == expected_answer(model, dense, 6)
    again = run("quantize", folder, "--format", "nf4", "--output", tmp_path / "again", status=1)
    assert "quantised already" in again.err


def test_a_gguf_file_is_a_model(run, dense, text, tmp_path):
    model = load(dense)
    file = writers.gguf_file(model, tmp_path)
    output = run("perplexity", file, "--text", text, "--tokenizer", dense)
    assert perplexity(output) == expected_perplexity(model, dense)
    assert "--tokenizer" in run("generate", file, "--prompt", "a", status=1).err


@pytest.mark.parametrize("context", [2, 5, 14])
def test_each_token_is_scored_once(run, dense, text, context):
    output = run("perplexity", dense, "--text", text, "--context", context)
    assert perplexity(output) == expected_perplexity(load(dense), dense, context)


def test_a_text_from_windows_scores_the_same(run, dense, text):
    clean = run("perplexity", dense, "--text", text).out
    text.write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert run("perplexity", dense, "--text", text).out == clean
    for encoding in ("utf-16", "utf-16-le"):
        text.write_text(TEXT, encoding)
        assert "--encoding" in run("perplexity", dense, "--text", text, status=1).err
        assert run("perplexity", dense, "--text", text, "--encoding", encoding).out == clean


def test_generating_stops_at_the_models_last_position(run, dense):
    output = run("generate", dense, "--prompt", "the cat")
    assert output.out == expected_answer(load(dense), dense, 30)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.long)])
def test_generating_compiles_unless_told_not_to(run, dense, compiles):
    graphs = counters["stats"]["unique_graphs"]
    output = run("generate", dense, "--prompt", "the cat", "--max-new-tokens", 6, compiles=compiles)
    assert output.out == expected_answer(load(dense), dense, 6)
    assert (counters["stats"]["unique_graphs"] > graphs) == compiles


def test_a_config_from_windows_is_read(run, dense, text, tmp_path):
    config = shutil.copytree(dense, tmp_path / "model") / "config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    output = run("perplexity", config.parent, "--text", text)
    assert perplexity(output) == expected_perplexity(load(dense), dense)


def test_a_seed_repeats_a_sample(run, dense):
    def sample(seed):
        return run("generate", dense, "--prompt", "a", "--temperature", 2, "--seed", seed).out

    assert sample(1) == sample(1) != sample(2)


def test_a_chat_template_is_applied(run, dense, tmp_path):
    folder = shutil.copytree(dense, tmp_path / "chat")
    (folder / "chat_template.jinja").write_text("the {{ messages[0].content }}")
    expected = expected_answer(load(dense), dense, 30)
    assert run("generate", folder, "--prompt", "cat").out == expected
    assert run("generate", folder, "--prompt", "the cat", "--raw").out == expected


def drop_tensor(folder):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del tensors["model.layers.0.mlp.up_proj.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])


QUANTIZE = "quantize model --format nf4 --output out"
MISTAKES = [
    ("generate ./absent --prompt a", None, "no file or folder ./absent"),
    ("generate text --prompt a", None, "no .gguf file"),
    ("generate model --prompt=", None, "--prompt is empty"),
    ("generate model --prompt a --max-new-tokens 0", None, "at least 1"),
    ("generate model --prompt a --system a", None, "chat template"),
    ("generate model --prompt a", drop_tensor, "up_proj.weight"),
    ("generate model --prompt a", lambda it: (it / "config.json").unlink(), "config.json"),
    ("generate model --prompt a", lambda it: (it / "tokenizer.json").unlink(), "--tokenizer"),
    ("perplexity model --text absent", None, "No such file or directory: 'absent'"),
    ("perplexity model --text text --context 33", None, "at most 32"),
    ("quantize model --format int5 --output out", None, "int5"),
    ("quantize model --format nf4 --output model", None, "already exists"),
    ("quantize model --format gguf_q8_0 --output out --skip *", None, "no layer"),
    (f"{QUANTIZE} --skip nothing", None, "nothing"),
    (QUANTIZE, truncate, "truncated"),
    (QUANTIZE, drop_tensor, "up_proj.weight"),
]


@pytest.mark.parametrize(("command", "damage", "cause"), MISTAKES)
def test_an_error_is_one_line_and_writes_nothing(
    command, damage, cause, dense, text, monkeypatch, run
):
    monkeypatch.chdir(text.parent)
    folder = shutil.copytree(dense, text.parent / "model")
    if damage:
        damage(folder)
    before = sorted(text.parent.rglob("*"))
    is_usage = cause in ("no file or folder ./absent", "no .gguf file", "at least 1", "int5")
    output = run(*command.split(), status=2 if is_usage else 1)
    (line,) = [each for each in output.err.splitlines() if each and "%|" not in each]
    assert line.startswith("error: ") and cause in line
    assert not output.out and sorted(text.parent.rglob("*")) == before


@pytest.mark.long
def test_a_model_from_the_hub_is_packed_and_answers(tmp_path):
    def command(*arguments):
        line = [sys.executable, "-m", "fly_torch", *map(str, arguments), "--dtype", "float32"]
        return subprocess.run(line, capture_output=True, text=True, check=True, timeout=600).stdout

    command("quantize", MODEL, "--format", "gguf_q8_0", "--output", tmp_path)
    question = "What is the capital of France?"
    assert "Paris" in command("generate", tmp_path, "--prompt", question, "--max-new-tokens", 12)


def test_activations_are_stored_or_asked_for(dense, text, tmp_path, run):
    plain, narrow = tmp_path / "plain", tmp_path / "narrow"
    run("quantize", dense, "--format", "int8", "--output", plain)
    run("quantize", dense, "--format", "int8", "--output", narrow, "--activations", "mxfp4")
    model = fly_torch.quantize_(load(dense), "int8", activations="mxfp4")
    expected = expected_perplexity(model, dense)
    assert perplexity(run("perplexity", narrow, "--text", text)) == expected
    options = ("--text", text, "--activations")
    assert perplexity(run("perplexity", plain, *options, "mxfp4")) == expected
    assert perplexity(run("perplexity", plain, *options, "checkpoint")) != expected
    assert "no packed layer for" in run("perplexity", dense, *options, "fp8", status=1).err
    assert "invalid choice: 'int4'" in run("perplexity", plain, *options, "int4", status=2).err
