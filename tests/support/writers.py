"""Checkpoints as other libraries write them. Each writer takes a model and a folder, and leaves the
model with the weights that its library decodes."""

import json

import gguf
import pytest
import safetensors.torch
import torch
import transformers

from support.formats import oracle, random_parts


def linears(model):
    return {
        name: each
        for name, each in model.named_modules()
        if type(each) is torch.nn.Linear and name != "lm_head"
    }


def save(model, folder, settings, replacements):
    """With other tensors in place of some, by the names that those have in the model."""
    state = {}
    for name, tensor in model.state_dict().items():
        if name != "lm_head.weight" or not model.config.tie_word_embeddings:
            state |= replacements.get(name, {name: tensor})
    safetensors.torch.save_file(
        {key: each.contiguous() for key, each in state.items()}, folder / "model.safetensors"
    )
    config = json.loads(model.config.to_json_string()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def bitsandbytes(model, folder):
    from bitsandbytes.functional import dequantize_4bit

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    packed = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=model.state_dict(),
        quantization_config=settings,
        device_map="cpu",
    )
    packed.save_pretrained(folder)
    for name, layer in linears(model).items():
        weight = packed.get_submodule(name).weight
        layer.weight.data = dequantize_4bit(weight.data, weight.quant_state)


def compressed_tensors(model, folder, preset="W4A16_ASYM"):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = 64
    packed = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict={key: each.clone() for key, each in model.state_dict().items()},
    )
    apply_quantization_config(
        packed, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for name in linears(model):
        layer, overall = packed.get_submodule(name), None
        groups = layer.weight.unflatten(1, (-1, scheme.weights.group_size or layer.in_features))
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, overall)
        layer.weight_scale.data = scale
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero
    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    packed.save_pretrained(folder, max_shard_size="40MB")
    compressor.update_config(folder)
    compressor.decompress_model(packed)
    for name, layer in linears(model).items():
        layer.weight.data = packed.get_submodule(name).weight.data.to(model.dtype)


def add_decoder_keys(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def gguf_file(model, folder, kind=gguf.GGMLQuantizationType.Q4_0, extra=None):
    config = model.config
    writer = gguf.GGUFWriter(folder / "model.gguf", config.model_type)
    writer.add_name("model")
    add_decoder_keys(writer, config)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_key_length(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers
    )
    for name, weight in model.named_parameters():
        stored, values = names.get_name(name, (".weight", ".bias")), weight.detach().float().numpy()
        if weight.ndim == 1:
            writer.add_tensor(stored, values)
            continue
        own = kind if "layers" in name else gguf.GGMLQuantizationType.Q8_0
        blocks = gguf.quantize(values, own)
        weight.data = torch.from_numpy(gguf.dequantize(blocks, own)).to(weight.dtype)
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            blocks = (
                blocks.reshape(-1, 2, config.head_dim // 2, blocks.shape[1])
                .swapaxes(1, 2)
                .reshape(blocks.shape)
            )
        writer.add_tensor(stored, blocks, raw_dtype=own)
    for name, values in (extra or {}).items():
        writer.add_tensor(name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def quark(model, folder, scheme):
    library = pytest.importorskip("quark.torch")
    packed = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict={key: each.clone() for key, each in model.state_dict().items()},
    )
    config = library.LLMTemplate.get("llama").get_config(scheme)
    config.global_quant_config.input_tensors = None
    quantizer = library.ModelQuantizer(config)
    packed = quantizer.freeze(quantizer.quantize_model(packed))
    for name, layer in linears(model).items():
        layer.weight.data = packed.get_submodule(name).weight.data.clone()
    packed.name_or_path = packed.config.name_or_path = ""
    library.export_safetensors(packed, folder)


def from_definition(model, folder, format, **settings):
    """GPTQ or AWQ, with random parts."""
    replacements = {}
    for name, layer in linears(model).items():
        parts = random_parts(format, *layer.weight.shape, tame=True)
        parts[2] /= 8
        if format != "awq":
            positions = torch.randperm if settings.get("desc_act") else torch.arange
            parts.append(positions(layer.in_features).int() // 64)
        layer.weight.data = oracle(format, parts, None).to(model.dtype)
        stored = dict(zip(("qweight", "qzeros", "scales", "g_idx"), parts, strict=False))
        stored["bias"] = torch.zeros(layer.out_features)
        replacements[f"{name}.weight"] = {f"{name}.{key}": each for key, each in stored.items()}
    save(model, folder, {"quant_method": format.split("_")[0]} | settings, replacements)


def gpt_oss(model, folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    replacements = {}
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            blocks, scales = torch.ops.fly.quantize(weight.mT * 8, "mxfp4")
            blocks = blocks.unflatten(-1, (-1, 16))
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=model.dtype)
            replacements[name] = {f"{name}_blocks": blocks, f"{name}_scales": scales}
        elif name.endswith("_bias"):
            weight.data.normal_(std=0.1)
    save(model, folder, {"quant_method": "mxfp4"}, replacements)
