"""Against llama.cpp's own programs, which must be on the PATH."""

import copy
import json
import re
import shutil
import subprocess
from pydoc_data.topics import topics

import fly_torch
import gguf
import numpy as np
import pytest
import torch
import transformers
from fly_torch._formats.ggml import FORMAT_OF_TYPE
from support.gguf_ropes import ROPES, with_rope
from support.gguf_twins import MODELS, assert_close, twin
from support.writers import add_decoder_keys

PROGRAMS = ("debug", "embedding", "gguf-split", "imatrix", "perplexity", "quantize", "tokenize")
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not all(shutil.which(f"llama-{each}") for each in PROGRAMS), reason="needs llama.cpp"
    ),
]
TEXT = " ".join(topics["execmodel"].split())
CONTEXT, CHUNKS = 128, 8


def llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=900)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def reading(path):
    """The arguments with which a program runs the model on the text."""
    text = path.with_name("text.txt")
    text.write_text(TEXT, "utf-8")
    return "-m", path, "-f", text, "-c", CONTEXT, "-t", 1


def assert_agrees(path, tolerance=2e-3):
    """On the logits of a prompt's last token. llama.cpp's GELU is a table of 16-bit floats."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 256, "--no-warmup"]
    saving = ["--save-logits", "--logits-output-dir", path.parent]
    llama("debug", "-m", path, "-p", "Lorem ipsum dolor", *exact, *saving)
    stem = path.parent / f"llamacpp-{path.stem}"
    tokens = torch.from_numpy(np.fromfile(f"{stem}-tokens.bin", np.int32)).long()
    model = fly_torch.from_pretrained(path, attn_implementation="eager")
    with torch.no_grad():
        found = model(tokens[None]).logits[0, -1]
    assert_close(found, torch.from_numpy(np.fromfile(f"{stem}.bin", np.float32)), tolerance)


# llama-debug runs no encoder.
@pytest.mark.parametrize("name", [each for each in MODELS if "t5" not in each])
def test_an_architecture(name, tmp_path):
    assert_agrees(twin(name).write(tmp_path, packed=False))


# llama.cpp leaves the first three unread, and chooses longrope's factors by the context's size.
OTHERWISE = ("yarn's bands", "yarn's gain", "yarn untruncated", "phi3 trained on 64")


@pytest.mark.parametrize("case", [each for each in ROPES if each not in OTHERWISE])
def test_rope_scaling(case, tmp_path):
    assert_agrees(with_rope(case).write(tmp_path, packed=False))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gemma2", "attn_logit_softcapping"),
        ("gemma2", "final_logit_softcapping"),
        ("gemma2", "attention.sliding_window"),
        ("gemma3", "attention.sliding_window"),
        ("gemma3", "final_logit_softcapping"),
        ("gemma3", "rope.freq_base"),
        ("gemma3", "rope.freq_base_swa"),
        ("deepseek-v2", "expert_weights_scale"),
        ("deepseek-v2", "rope.scaling.original_context_length"),
        ("deepseek-v3", "expert_weights_norm"),
        ("stablelm", "rope.dimension_count"),
    ],
)
def test_a_missing_key(name, key, tmp_path):
    made = twin(name)
    del made.keys[key]
    assert_agrees(made.write(tmp_path, packed=False))


def test_gemma3s_usual_pattern_of_windows(tmp_path):
    types = ["sliding_attention"] * 5 + ["full_attention"]
    made = twin("gemma3", num_hidden_layers=6, layer_types=types)
    del made.keys["attention.sliding_window_pattern"]
    assert_agrees(made.write(tmp_path, packed=False))


def test_an_encoder(tmp_path):
    """llama.cpp takes each block's own relative positions, as UMT5 does."""
    path = twin("umt5-encoder").write(tmp_path, packed=False)
    given = ["-m", path, "-p", "Lorem ipsum"]
    tokens = json.loads(re.search(r"\[[\d, ]+\]", llama("tokenize", *given, "--ids"))[0])
    each_token = ["--pooling", "none", "--embd-normalize", -1, "--embd-output-format", "array"]
    attention = ["--attention", "non-causal", "-fa", "off"]
    report = llama("embedding", *given, *each_token, *attention, "-t", 1)
    right = torch.tensor(json.loads(re.search(r"\[\[.*\]\]", report)[0]))
    with torch.no_grad():
        assert_close(fly_torch.from_pretrained(path)(torch.tensor([tokens]))[0][0], right, 2e-3)


def names_of(model):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return {names.get_name(key, (".weight",)): each for key, each in model.named_parameters()}


def interleaved_rows(name, weight, config):
    rows = torch.arange(len(weight))
    is_rotated = "attn_q." in name or "attn_k." in name
    return rows.view(-1, 2, config.head_dim // 2).mT.flatten() if is_rotated else rows


def assert_is_decoded(path, dense, tokens, oracle=None):
    """Gives the packed model, whose logits are those of the gguf package's weights."""
    dense = copy.deepcopy(dense)
    weights = names_of(dense)
    for entry in gguf.GGUFReader(oracle or path).tensors:
        weight = weights.pop(entry.name).data
        rows = interleaved_rows(entry.name, weight, dense.config)
        weight[rows] = torch.tensor(gguf.dequantize(entry.data, entry.tensor_type))
    assert not weights
    model = fly_torch.from_pretrained(path, dtype=torch.float32)
    with torch.no_grad():
        assert_close(model(tokens).logits, dense(tokens).logits)
    return model


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows hold the largest blocks."""
    made = twin("llama-tied", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    path = made.write(tmp_path_factory.mktemp("wide"), packed=False)
    counts = path.with_name("counts.gguf")
    llama("imatrix", *reading(path), "-o", counts, "--chunks", 2)
    return made.model, path, counts


# The quantiser writes no NVFP4.
@pytest.mark.parametrize("kind", [each for each in FORMAT_OF_TYPE if each != "NVFP4"])
def test_each_type_of_the_quantiser(kind, wide, tmp_path):
    dense, source, counts = wide
    path, choice = tmp_path / "model.gguf", ["--tensor-type", f"ffn_down={kind.lower()}"]
    llama("quantize", "--imatrix", counts, *choice, source, path, "Q8_0", 1)
    # The gguf package does not decode Q1_0, so llama.cpp does.
    if oracle := tmp_path / "floats.gguf" if kind == "Q1_0" else None:
        llama("quantize", "--allow-requantize", path, oracle, "F32", 1)
    model = assert_is_decoded(path, dense, torch.arange(8)[None], oracle)
    assert model.model.layers[0].mlp.down_proj.format == FORMAT_OF_TYPE[kind]


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(name), model.config
    path = tmp_path_factory.mktemp("pretrained") / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    add_decoder_keys(writer, config)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(each) for each in merges])
    writer.add_add_bos_token(False)
    for key, weight in names_of(model).items():
        rows = weight.data[interleaved_rows(key, weight, config)]
        writer.add_tensor(key, (rows.half() if rows.ndim > 1 else rows).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    return model, path, tokens[0, : CHUNKS * CONTEXT].view(CHUNKS, CONTEXT)


@pytest.mark.parametrize("mix", ["Q4_0", "Q4_K_M", "IQ3_S"])
def test_a_pretrained_model(mix, pretrained, tmp_path):
    dense, source, tokens = pretrained
    path = tmp_path / "model.gguf"
    llama("quantize", source, path, mix, 1)
    assert_is_decoded(path, dense, tokens[:1, :32])

    llama("gguf-split", "--split-max-tensors", 200, path, tmp_path / "part")
    model = fly_torch.from_pretrained(tmp_path / "part-00001-of-00002.gguf")
    # llama.cpp scores the second half of each chunk.
    with torch.no_grad():
        scores = torch.cat([model(row[None]).logits[0, CONTEXT // 2 : -1] for row in tokens])
    ours = torch.nn.functional.cross_entropy(scores, tokens[:, CONTEXT // 2 + 1 :].flatten()).exp()
    report = llama("perplexity", *reading(path), "--chunks", CHUNKS)
    theirs = re.search(r"PPL = ([\d.]+)", report)[1]
    print(f"{mix}: perplexity {ours:.2f}, and {theirs} in llama.cpp")
    assert ours.item() == pytest.approx(float(theirs), rel=0.02)
