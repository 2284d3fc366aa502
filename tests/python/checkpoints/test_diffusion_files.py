"""Diffusion transformers in GGUF and NF4."""

import diffusers
import fly_torch
import gguf
import pytest
import safetensors.torch
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer
from fly_torch._checkpoints.diffusion import conversion
from fly_torch._checkpoints.diffusion.rows import Rows
from fly_torch._checkpoints.diffusion.weights import Weight
from fly_torch._formats import FORMATS
from fly_torch._integrations.disguises import packed_layers
from support.diffusion import assert_same_prediction, flux, prediction, sd3

Q4_0 = gguf.GGMLQuantizationType.Q4_0
# The linear layers of `sd3()` as its authors name them, and their shapes.
LAYERS = {
    "t_embedder.mlp.0": (64, 256),
    "t_embedder.mlp.2": (64, 64),
    "y_embedder.mlp.0": (64, 64),
    "y_embedder.mlp.2": (64, 64),
    "context_embedder": (64, 64),
    "joint_blocks.0.x_block.attn.qkv": (192, 64),
    "joint_blocks.0.x_block.attn.proj": (64, 64),
    "joint_blocks.0.x_block.adaLN_modulation.1": (384, 64),
    "joint_blocks.0.x_block.mlp.fc1": (256, 64),
    "joint_blocks.0.x_block.mlp.fc2": (64, 256),
    "joint_blocks.0.context_block.attn.qkv": (192, 64),
    "joint_blocks.0.context_block.adaLN_modulation.1": (128, 64),
    "final_layer.adaLN_modulation.1": (128, 64),
    "final_layer.linear": (16, 64),
}


def original_tensors():
    shapes = {"pos_embed": (1, 64, 64)}
    for name, shape in (LAYERS | {"x_embedder.proj": (64, 4, 2, 2)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: torch.randn(shape) / 8 for name, shape in shapes.items()}


def write(folder, tensors, keys=()):
    """Gives the file, and the tensors as the gguf package decodes them."""
    writer, decoded = gguf.GGUFWriter(folder / "model.gguf", "sd3"), dict(tensors)
    for key, value in dict(keys).items():
        writer.add_array(key, value)
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            blocks = gguf.quantize(tensor.numpy(), Q4_0)
            writer.add_tensor(name, blocks, raw_dtype=Q4_0)
            decoded[name] = torch.from_numpy(gguf.dequantize(blocks, Q4_0))
        else:
            writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf", decoded


def linear_names(model):
    return {name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_gguf_file_in_its_authors_names_loads_packed(prefix, tmp_path):
    config = str(tmp_path / "config")
    sd3().save_config(config)
    tensors = {prefix + name: each for name, each in original_tensors().items()}
    file, decoded = write(tmp_path, tensors)
    kind = diffusers.SD3Transformer2DModel
    dense = kind.from_single_file(decoded, config=config)
    model = fly_torch.from_pretrained(file, config=config)
    assert type(model) is kind and packed_layers(model).keys() == linear_names(dense)
    assert_same_prediction(model, dense)

    # diffusers decodes in float16.
    settings = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    theirs = kind.from_single_file(str(file), config=config, quantization_config=settings)
    torch.testing.assert_close(prediction(model), prediction(theirs), atol=1e-2, rtol=1e-2)

    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(prediction(kind.from_pretrained(tmp_path / "saved")), prediction(model))


def test_a_gguf_file_in_diffusers_names_takes_the_config_beside_it(tmp_path):
    dense = flux()
    dense.save_config(tmp_path)
    file, decoded = write(tmp_path, dense.state_dict())
    dense.load_state_dict(decoded)
    model = fly_torch.from_pretrained(tmp_path, gguf_file=file.name)
    assert packed_layers(model).keys() == linear_names(dense)
    assert_same_prediction(model, dense)


def test_every_layer_of_flux_stays_packed_through_its_conversion(tmp_path):
    """That has the published model's sizes written into it, so the tensors here have no data."""
    size, layers, weights = 3072, {"img_in": (3072, 64), "txt_in": (3072, 4096)}, {}
    for name, inputs in (("time_in", 256), ("vector_in", 768)):
        layers |= {f"{name}.in_layer": (size, inputs), f"{name}.out_layer": (size, size)}
    multiples = {"final_layer.adaLN_modulation.1": (2, 1), "single_blocks.0.modulation.lin": (3, 1)}
    multiples |= {"single_blocks.0.linear1": (7, 1), "single_blocks.0.linear2": (1, 5)}
    norms = ["single_blocks.0"]
    for side in ("double_blocks.0.img", "double_blocks.0.txt"):
        multiples |= {f"{side}_mod.lin": (6, 1), f"{side}_attn.qkv": (3, 1)}
        multiples |= {f"{side}_attn.proj": (1, 1), f"{side}_mlp.0": (4, 1), f"{side}_mlp.2": (1, 4)}
        norms.append(f"{side}_attn")
    layers |= {name: (n * size, k * size) for name, (n, k) in multiples.items()}
    for name, (n, k) in (layers | {"final_layer.linear": (64, size)}).items():
        blocks = torch.empty(n, k // 32 * 18, dtype=torch.uint8, device="meta")
        weights[f"{name}.weight"] = Weight("gguf_q4_0", (n, k), [blocks])
        weights[f"{name}.bias"] = Weight.dense(torch.empty(n, device="meta"))
    for name in [f"{each}.norm.{kind}_norm.scale" for each in norms for kind in ("query", "key")]:
        weights[name] = Weight.dense(torch.empty(128, device="meta"))
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)
    assert conversion.usual_repository(weights) == "black-forest-labs/FLUX.1-schnell"
    stored = conversion.read_layers(tmp_path, weights, model)
    assert stored.layers.keys() == linear_names(model)
    assert stored.replaced_keys() | stored.tensors.keys() == model.state_dict().keys()


def test_a_tensor_that_comfyui_reshaped_gets_its_shape_back(tmp_path):
    dense, name = sd3(), "pos_embed.proj.weight"
    dense.save_config(tmp_path)
    tensors = dense.state_dict()
    shape = list(tensors[name].shape)
    tensors[name] = tensors[name].view(-1, 256)
    file, decoded = write(tmp_path, tensors, {f"comfy.gguf.orig_shape.{name}": shape})
    dense.load_state_dict(decoded | {name: decoded[name].view(shape)})
    assert_same_prediction(fly_torch.from_pretrained(file), dense)


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"context_embedder.bias": None}, {}, "context_embedder.bias"),
        ({"context_embedder.scale_weight": torch.ones(1)}, {}, "scale_weight"),
        ({"y_embedder.mlp.0.weight": torch.ones(64, 32)}, {}, "text_embedder.linear_1"),
        ({"x_embedder.proj.bias": torch.ones(3)}, {}, "pos_embed.proj.bias"),
        ({}, {"sd3.rotation": [1]}, "sd3.rotation"),
        ({}, {"comfy.gguf.orig_shape.pos_embed": [3]}, "orig_shape.pos_embed"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(changes, keys, message, tmp_path):
    sd3().save_config(tmp_path)
    tensors = {name: it for name, it in (original_tensors() | changes).items() if it is not None}
    with pytest.raises(ValueError, match=message):
        fly_torch.from_pretrained(write(tmp_path, tensors, keys)[0])


def test_an_unknown_file_asks_for_a_config(tmp_path):
    with pytest.raises(ValueError, match="give `config`"):
        fly_torch.from_pretrained(write(tmp_path, {"img.weight": torch.ones(2, 32)})[0])


@pytest.mark.parametrize(
    ("change", "stays_packed"),
    [
        (lambda it: torch.split(it, (1, 2, 5), dim=0)[2], True),
        (lambda it: torch.cat(it.chunk(2)[::-1]), True),
        (lambda it: it[2:8:2].contiguous(), True),
        (lambda it: it.chunk(2, dim=1)[1], False),
        (lambda it: torch.cat([it, it], dim=-1), False),
        (lambda it: it.t(), False),
        (lambda it: it + 1, False),
    ],
)
@pytest.mark.parametrize("format", ["gguf_q4_0", "nf4"])
def test_only_moving_rows_leaves_a_tensor_packed(format, change, stays_packed):
    stored = Weight(format, (8, 64), FORMATS[format].encode(torch.randn(8, 64)))
    result = change(Rows.of(stored))
    assert isinstance(result, Rows) == stays_packed
    assert torch.equal(result.dense() if stays_packed else result, change(stored.decoded()))


@pytest.mark.parametrize("nested", [False, pytest.param(True, marks=pytest.mark.long)])
def test_an_nf4_folder_loads_packed(nested, tmp_path, monkeypatch):
    # diffusers asks for a GPU, which bitsandbytes no longer needs.
    monkeypatch.setattr(BnB4BitDiffusersQuantizer, "validate_environment", lambda *_, **__: None)
    dense, folder = flux(), tmp_path / "nf4"
    dense.save_pretrained(tmp_path / "dense")
    settings = diffusers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    theirs = type(dense).from_pretrained(
        tmp_path / "dense",
        quantization_config=settings,
        torch_dtype=torch.float32,
        device_map={"": "cpu"},
    )
    theirs.save_pretrained(folder)
    for name in linear_names(dense):
        weight = theirs.get_submodule(name).weight
        dense.get_submodule(name).weight.data = dequantize_4bit(weight.data, weight.quant_state)
    model = fly_torch.from_pretrained(folder)
    assert packed_layers(model).keys() == linear_names(dense)
    assert_same_prediction(model, dense)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(prediction(fly_torch.from_pretrained(tmp_path / "saved")), prediction(model))

    file = folder / "diffusion_pytorch_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors["proj_out.bias"], model
    file.unlink()
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(ValueError, match=r"proj_out\.bias"):
        fly_torch.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "nested"),
    [
        ("nf4", False),
        *(pytest.param(*it, marks=pytest.mark.long) for it in [("nf4", True), ("fp4", False)]),
    ],
)
def test_an_nf4_file_in_its_authors_names_loads_packed(kind, nested, tmp_path):
    config, file = str(tmp_path / "config"), tmp_path / "model.safetensors"
    sd3().save_config(config)
    decoded = {f"model.diffusion_model.{name}": it for name, it in original_tensors().items()}
    tensors = decoded | {"vae.decoder.weight": torch.ones(2)}
    for name in [name for name, each in decoded.items() if each.ndim == 2]:
        codes, state = quantize_4bit(decoded[name], quant_type=kind, compress_statistics=nested)
        tensors |= {f"{name}.{key}": it.clone() for key, it in state.as_dict(packed=True).items()}
        tensors[name], decoded[name] = codes, dequantize_4bit(codes, state)
    safetensors.torch.save_file(tensors, file)
    dense = diffusers.SD3Transformer2DModel.from_single_file(decoded, config=config)
    model = fly_torch.from_pretrained(file, config=config)
    assert packed_layers(model).keys() == linear_names(dense)
    assert_same_prediction(model, dense)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(prediction(fly_torch.from_pretrained(tmp_path / "saved")), prediction(model))

    layer = "model.diffusion_model.context_embedder.weight"
    state = f"{layer}.quant_state.bitsandbytes__{kind}"
    for changes in (
        {f"{layer}.absmax": None},
        {state: None},
        {state: tensors[state][:-3]},
        {f"{layer}.rotation": torch.ones(2)},
    ):
        changed = {name: each for name, each in (tensors | changes).items() if each is not None}
        safetensors.torch.save_file(changed, tmp_path / "changed.safetensors")
        with pytest.raises(ValueError, match="context_embedder"):
            fly_torch.from_pretrained(tmp_path / "changed.safetensors", config=config)
