"""A GGUF file gives the logits of the model that it was converted from."""

import fly_torch
import gguf
import numpy as np
import pytest
import torch
from fly_torch._checkpoints.gguf_models.architectures import ARCHITECTURES
from fly_torch._formats.ggml import FORMAT_OF_TYPE
from fly_torch._nn.packed import Packed
from support.formats import random_parts
from support.gguf_ropes import ROPES, with_rope
from support.gguf_twins import MODELS, TOKENS, TYPE, assert_close, logits, rope, twin
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS


def load(path, **options):
    return fly_torch.from_pretrained(path, attn_implementation="eager", **options)


def check(made, folder, saved=False, **options):
    model, right = load(made.write(folder, **options)), logits(made.model)
    assert_close(logits(model), right)
    if saved:
        model.save_pretrained(folder / "saved")
        assert_close(logits(load(folder / "saved")), right)
    return model


def packed_layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, Packed)}


def test_all_that_the_libraries_know_is_read():
    known = {it.table or it.model_type for it in ARCHITECTURES.values()} | set(ARCHITECTURES)
    # Files call the first two "llama" and "t5", and the others are no architectures.
    others = {"mistral", "umt5", "general", "tokenizer"}
    assert {*GGUF_CONFIG_MAPPING, *GGUF_CONFIG_ARCHS} - known == others
    assert {each[0] for each in MODELS.values()} == set(ARCHITECTURES)
    assert {each.name for each in gguf.quants._type_traits} <= {*FORMAT_OF_TYPE, "BF16"}


# Each is much like another.
VARIANTS = ("deci", "deepseek-v2", "falcon-7b", "falcon-mamba", "gemma", "gemma4-shared", "qwen2")
VARIANTS += ("qwen3", "qwen35", "stablelm", "t5", "umt5-encoder")


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[pytest.mark.long] * (it in VARIANTS)) for it in MODELS]
)
def test_an_architecture_loads_packed_and_saves(name, tmp_path):
    made = twin(name)
    model = check(made, tmp_path, saved=True)
    assert type(model) is type(made.model)
    stored = [each for each in made.tensors if made.is_packed(each) and "_b.weight" not in each]
    held = {each.part0.data_ptr() for each in packed_layers(model).values()}
    assert len(held) == len(stored) + 2 * (name == "deepseek-v3")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(it, marks=[pytest.mark.long] * (it != "gemma3"))
        for it in MODELS
        if not it.endswith("encoder")
    ],
)
def test_it_generates_and_loads_in_16_bits(name, tmp_path):
    made = twin(name)
    path = made.write(tmp_path)
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    found, right = (each.generate(TOKENS, **options) for each in (load(path), made.model))
    assert_close(torch.stack(found.logits), torch.stack(right.logits))

    # Rounding may choose other experts for a few tokens.
    found, right = logits(load(path, dtype=torch.bfloat16)).float(), logits(made.model)
    assert ((found - right).norm(dim=-1) / right.norm(dim=-1)).median() < 0.1


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss"])
@pytest.mark.parametrize("kind", ["up", "down"])
def test_experts_that_are_partly_floats(name, kind, tmp_path):
    """The quantiser falls back on 16-bit floats where no block fits a row."""
    made, key = twin(name), f"blk.1.ffn_{kind}_exps.weight"
    made.tensors[key] = made.tensors[key].half().contiguous().numpy(), TYPE.F16
    check(made, tmp_path, saved=True)


@pytest.mark.parametrize("name", ["gpt2", "gpt-oss", "qwen35-moe"])
def test_a_file_of_floats(name, tmp_path):
    check(twin(name), tmp_path, packed=False)


def test_split_files(tmp_path):
    check(twin("mixtral"), tmp_path, split_max_tensors=9)
    assert len([*tmp_path.glob("*.gguf")]) == 3


def test_a_tied_embedding_with_a_code_book(tmp_path):
    made, kind = twin("llama-tied", hidden_size=256, num_hidden_layers=1), "IQ2_XS"
    (blocks,) = random_parts(FORMAT_OF_TYPE[kind], 288, 256, tame=True)
    made.tensors["token_embd.weight"] = blocks.numpy(), TYPE[kind]
    made.model.lm_head.weight.data = torch.from_numpy(gguf.dequantize(blocks.numpy(), TYPE[kind]))
    model = check(made, tmp_path)
    assert model.lm_head.format == FORMAT_OF_TYPE[kind]
    assert model.lm_head.part0.data_ptr() == model.model.embed_tokens.part0.data_ptr()


def test_nvfp4_with_scales_for_whole_weights(tmp_path):
    made, generator = twin("qwen3-moe"), np.random.default_rng(0)
    weights = {"output": made.model.lm_head.weight}
    weights["blk.1.ffn_down_exps"] = made.model.model.layers[1].mlp.experts.down_proj
    for name, weight in weights.items():
        blocks = generator.integers(0, 256, (*weight.shape[:-1], 36), np.uint8)
        scale = torch.rand(weight.shape[:-2] or 1) / 1000
        weight.data = torch.from_numpy(gguf.dequantize(blocks, TYPE.NVFP4)) * scale.view(
            *weight.shape[:-2], 1, 1
        )
        made.tensors |= {f"{name}.weight": (blocks, TYPE.NVFP4), f"{name}.scale": scale}
        made.tensors[f"{name}.input_scale"] = scale * 7
    assert check(made, tmp_path).lm_head.format == "fly.gguf_nvfp4"


def divisors(**settings):
    """What turns the plain frequencies into those of the settings."""
    plain = {"rope_parameters": settings["rope_parameters"] | {"rope_type": "default"}}
    first, second = (twin("qwen2", **it).model.model.rotary_emb for it in (plain, settings))
    return first.inv_freq / second.inv_freq


def llama3(original):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
    return rope("llama3", factor=8.0, original_max_position_embeddings=original, **bands)


@pytest.mark.parametrize(("original", "kind"), [(8192, "llama3"), (16, "longrope")])
def test_frequency_factors(original, kind, tmp_path):
    made = twin("llama-tied", **llama3(original))
    made.tensors["rope_freqs.weight"] = divisors(**llama3(original))
    model = check(made, tmp_path, saved=True)
    assert model.config.rope_parameters["rope_type"] == kind
    torch.testing.assert_close(
        model.model.rotary_emb.inv_freq, made.model.model.rotary_emb.inv_freq, rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("case", ROPES)
def test_rope_scaling(case, tmp_path):
    check(with_rope(case), tmp_path, saved=True)


def test_biases_that_no_block_has_are_zeros(tmp_path):
    made = twin("llama")
    for number, layer in enumerate(made.model.model.layers):
        layer.self_attn.o_proj.bias.data.zero_()
        del made.tensors[f"blk.{number}.attn_output.bias"]
    check(made, tmp_path)


def test_a_bias_that_the_dense_model_has_no_room_for(tmp_path):
    made = twin("qwen2")
    made.tensors["output.bias"] = torch.randn(288)
    made.model.lm_head.bias = torch.nn.Parameter(made.tensors["output.bias"])
    check(made, tmp_path, saved=True)


def test_joined_and_separate_attention_inputs(tmp_path):
    made = twin("phi2")
    for stem in ("blk.0.attn_{}.weight", "blk.0.attn_{}.bias"):
        made.tensors[stem.format("qkv")] = torch.cat(
            [made.tensors.pop(stem.format(each)) for each in "qkv"]
        )
    check(made, tmp_path)
    made = twin("phi3")
    pieces = made.tensors.pop("blk.1.attn_qkv.weight").split([64, 32, 32])
    made.tensors |= {f"blk.1.attn_{it}.weight": pieces["qkv".index(it)] for it in "qkv"}
    check(made, tmp_path)


def test_a_tensor_for_each_expert(tmp_path):
    made = twin("mixtral")
    for name in [each for each in made.tensors if "_exps" in each]:
        for number, weight in enumerate(made.tensors.pop(name)):
            made.tensors[name.replace("_exps", f".{number}")] = weight
    assert check(made, tmp_path).model.layers[0].mlp.experts.down_proj.format == "gguf_q8_0"


def test_deepseeks_older_files_keep_the_latent_projection_packed(tmp_path):
    made = twin("deepseek-v2")
    for kind in ("key", "value"):
        made.keys[f"attention.{kind}_length"] = made.keys.pop(f"attention.{kind}_length_mla")
    made.keys["attention.head_count_kv"] = 4
    for number, layer in enumerate(made.model.model.layers):
        del made.tensors[f"blk.{number}.attn_k_b.weight"]
        del made.tensors[f"blk.{number}.attn_v_b.weight"]
        made.tensors[f"blk.{number}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.data
    assert "model.layers.0.self_attn.kv_b_proj" in packed_layers(check(made, tmp_path))


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen35"])
def test_blocks_that_draft_further_tokens_are_left(name, tmp_path):
    made = twin(name)
    made.keys |= {"block_count": 3, "nextn_predict_layers": 1}
    made.tensors["blk.2.nextn.enorm.weight"] = torch.ones(64)
    check(made, tmp_path)


@pytest.mark.parametrize(("name", "blocks"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemmas_scale_their_queries_otherwise(name, blocks, tmp_path):
    types = MODELS[name][2]["layer_types"] * (blocks // 2)
    made = twin(name, num_hidden_layers=blocks, layer_types=types, query_pre_attn_scalar=16)
    assert load(made.write(tmp_path, packed=False)).config.query_pre_attn_scalar == 16


def test_token_ids(tmp_path):
    made = twin("qwen2")
    ids = {"eos": 5, "eot": 7, "padding": 2**32 - 1}
    made.keys |= {f"/tokenizer.ggml.{name}_token_id": value for name, value in ids.items()}
    settings = load(made.write(tmp_path)).generation_config
    assert (settings.eos_token_id, settings.pad_token_id) == ([5, 7], None)
