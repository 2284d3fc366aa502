"""`from_pretrained` on other libraries' checkpoints, against the same models decoded."""

import functools
import json

import fly_torch
import pytest
import safetensors.torch
import torch
import transformers
from fly_torch._checkpoints.repacking import repack_all
from support import writers
from support.formats import MODEL, random_parts
from support.kernels import run_python
from support.targets import DEVICES, launches_during

SMALL = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}


def small_llama(**changes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL | changes)).eval()


def load(writer, twin, folder, **options):
    return fly_torch.from_pretrained(writer(twin, folder) or folder, **options)


@torch.no_grad()
def assert_same_logits(model, twin, ids=None, tolerance=1e-4):
    ids = torch.randint(96, (2, 7)) if ids is None else ids
    actual, launches = launches_during(lambda: model(ids.to(model.device)).logits, "")
    expected = twin(ids).logits
    assert (actual.cpu() - expected).norm() < tolerance * expected.norm()
    assert launches >= 2 * twin.config.num_hidden_layers


@pytest.mark.parametrize(
    "writer",
    [
        pytest.param(writers.bitsandbytes, marks=pytest.mark.long),
        pytest.param(writers.compressed_tensors, marks=pytest.mark.long),
        writers.gguf_file,
    ],
)
def test_a_pretrained_model(writer, tmp_path):
    twin = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = load(writer, twin, tmp_path)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    assert_same_logits(model, twin, prompt.input_ids)
    assert sum(isinstance(each, fly_torch.PackedLinear) for each in model.modules()) >= 210
    texts = [each.generate(**prompt, max_new_tokens=8, do_sample=False) for each in (model, twin)]
    assert tokenizer.decode(texts[0][0]) == tokenizer.decode(texts[1][0])


def _by(writer, *args, **kwargs):
    return lambda model, folder: writer(model, folder, *args, **kwargs)


SCHEMES = {
    "gptq": _by(writers.from_definition, "gptq_int4", bits=4),
    "gptq act-order": _by(
        writers.from_definition, "gptq_v2_int3", bits=3, desc_act=True, checkpoint_format="gptq_v2"
    ),
    "awq": _by(writers.from_definition, "awq", bits=4, version="GEMM"),
    **{
        f"compressed-tensors {preset}": _by(writers.compressed_tensors, preset)
        for preset in ("W4A16", "W8A16", "W8A8", "NVFP4A16", "MXFP4A16", "MXFP8A16")
    },
    **{
        f"quark {scheme}": _by(writers.quark, scheme)
        for scheme in ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "int4_wo_64", "uint4_wo_64")
    },
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_scheme(scheme, tmp_path):
    twin = small_llama()
    model = load(SCHEMES[scheme], twin, tmp_path)
    # A product may skip a weight's rounding: to float16, or in that library's NVFP4 to bfloat16.
    assert_same_logits(model, twin, tolerance=1e-2 if "NVFP4" in scheme else 1e-3)


@pytest.mark.parametrize(
    ("stored", "settings", "format"),
    [
        ("awq", {"bits": 4}, "int4"),
        ("gptq_int4", {"bits": 4}, "int4"),
        ("gptq_int4", {"bits": 4, "desc_act": True}, "int4"),
        ("gptq_v2_int8", {"bits": 8, "desc_act": True, "checkpoint_format": "gptq_v2"}, "int8"),
        ("gptq_int3", {"bits": 3, "desc_act": True}, "gptq_int3"),
        ("gptq_int2", {"bits": 2}, "gptq_int2"),
    ],
)
def test_repacking_changes_no_weight_and_no_file(stored, settings, format, tmp_path):
    twin, is_sorted = small_llama(), "desc_act" in settings
    writers.from_definition(twin, tmp_path, stored, **settings)
    before = (tmp_path / "model.safetensors").read_bytes()
    model, plain = (fly_torch.from_pretrained(tmp_path, repack=each) for each in (True, False))
    assert (tmp_path / "model.safetensors").read_bytes() == before
    model.save_pretrained(tmp_path / "again")
    again = fly_torch.from_pretrained(tmp_path / "again")
    for name, dense in writers.linears(twin).items():
        layers = [each.get_submodule(name) for each in (model, again, plain)]
        assert all(torch.equal(each.weight, dense.weight) for each in layers)
        assert [(each.format, len(each.parts), each.order is not None) for each in layers] == [
            *[(format, 3, is_sorted)] * 2,
            (stored, 3 + is_sorted, False),
        ]
    for each in (again, plain):
        assert_same_logits(each, twin, tolerance=3e-3)


@pytest.mark.parametrize("format", ["gptq_int4", "gptq_int3", "int4"])
@pytest.mark.parametrize("groups", ["equal", "unequal", "symmetric"])
def test_repacking_sorts_only_equal_groups(format, groups):
    parts, g_idx = random_parts(format, 32, 256, tame=True), torch.randperm(256).int() // 64
    if groups == "unequal":
        g_idx[g_idx.argmax()] = 0
    if groups == "symmetric" and format != "gptq_int3":
        parts = parts[:2] if format == "int4" else [parts[0], parts[1] * 0 + 0x77777777, parts[2]]
    layers = {"": fly_torch.PackedLinear([*parts, g_idx], format)}
    weight = layers[""].weight
    repack_all(layers)
    assert torch.equal(layers[""].weight, weight)
    assert (layers[""].order is None) == (groups == "unequal")
    assert (len(layers[""].parts) == 2) == (groups == "symmetric" and format != "gptq_int3")


@pytest.mark.parametrize("device", DEVICES)
def test_gpt_oss_runs_through_the_expert_path(device, tmp_path):
    config = transformers.GptOssConfig(**SMALL, num_local_experts=6, num_experts_per_tok=2)
    twin = transformers.GptOssForCausalLM(config).eval()
    model = load(writers.gpt_oss, twin, tmp_path, device_map=device)
    for length in (3, 13, 50, 200):
        ids = torch.randint(96, (1, length))
        assert_same_logits(model, twin, ids)
        assert launches_during(functools.partial(model, ids.to(device)), "moe_linear")[1] >= 4


@pytest.mark.parametrize("device", DEVICES)
def test_a_loaded_model_compiles_and_is_saved_again(device, tmp_path):
    twin = small_llama(tie_word_embeddings=True)
    model = load(writers.gguf_file, twin, tmp_path, device_map=device)
    assert model.lm_head.part0 is model.model.embed_tokens.part0
    model.save_pretrained(tmp_path / "again")
    again = fly_torch.from_pretrained(tmp_path / "again", device_map=device)
    again.compile(backend="fly", fullgraph=True)
    assert_same_logits(again, twin)


def test_a_model_that_we_quantised_is_saved_and_loaded(tmp_path):
    twin = fly_torch.quantize_(small_llama(attention_bias=True), "nvfp4")
    twin.save_pretrained(tmp_path)
    assert_same_logits(fly_torch.from_pretrained(tmp_path), twin)
    halved = fly_torch.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert halved.dtype == torch.bfloat16
    assert_same_logits(halved, twin, tolerance=3e-2)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_other_gguf_architectures(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **SMALL, initializer_range=0.2)
    twin = transformers.AutoModelForCausalLM.from_config(config)
    assert_same_logits(load(writers.gguf_file, twin, tmp_path), twin)


def test_a_gguf_files_frequency_factors_apply(tmp_path):
    twin, factors = small_llama(initializer_range=0.2), torch.linspace(1, 8, 16)
    twin.model.rotary_emb.inv_freq /= factors
    writers.gguf_file(twin, tmp_path, extra={"rope_freqs.weight": factors})
    assert_same_logits(fly_torch.from_pretrained(tmp_path, gguf_file="model.gguf"), twin)


def test_loading_decodes_nothing_and_shows_progress(tmp_path):
    SCHEMES["gptq"](small_llama(), tmp_path)
    output = run_python(f"""
        import fly_torch
        from support.targets import launches_during
        load = lambda **options: fly_torch.from_pretrained("{tmp_path}", **options)
        assert launches_during(load, "dequantize")[1] == 0
        assert launches_during(lambda: load(repack=False), "")[1] == 0
    """)
    assert "100%" in output


def _edit_tensors(edit, folder):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def _without(name):
    return functools.partial(_edit_tensors, lambda tensors: tensors.pop(name))


def _with(name, tensor):
    return functools.partial(_edit_tensors, lambda tensors: tensors.update({name: tensor}))


def _configured(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= changes
        (folder / "config.json").write_text(json.dumps(config))

    return edit


def _truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: _truncate(folder / "model.safetensors"), "model.safetensors is truncated"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
            "pickled",
        ),
        (_without(f"{UP}.scales"), f"{UP}.scales is missing"),
        (_without(f"{UP}.qweight"), f"{UP}.qweight is missing"),
        (_without("model.norm.weight"), "lacks the tensors model.norm.weight"),
        (_with(f"{UP}.scales", torch.ones(2, 8).half()), rf"{UP}: .*but got float16\[2, 8\]"),
        (_with(f"{UP}.rotation", torch.ones(1)), f"{UP}.rotation belongs to a scheme"),
        (_configured(quant_method="aqlm"), "method 'aqlm' is not supported"),
        (_configured(checkpoint_format="marlin"), "format 'marlin' is not supported"),
        (_configured(bits=9), "bit width 9 is not supported"),
    ],
)
def test_a_bad_checkpoint_is_named(damage, message, tmp_path):
    SCHEMES["gptq"](small_llama(), tmp_path)
    damage(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        fly_torch.from_pretrained(tmp_path)


def test_a_bad_gguf_file_is_named(tmp_path):
    path = writers.gguf_file(small_llama(), tmp_path)
    _truncate(path)
    with pytest.raises(ValueError, match=r"model\.gguf is truncated"):
        fly_torch.from_pretrained(path)
    model = small_llama()
    del model.model.layers[1].mlp.up_proj
    with pytest.raises(ValueError, match=r"blk\.1\.ffn_up\.weight is missing"):
        fly_torch.from_pretrained(writers.gguf_file(model, tmp_path))
