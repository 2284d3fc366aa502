"""`FlyConfig`, and what transformers makes of a model that we saved."""

import copy
import json
import pickle

import fly_torch
import pytest
import torch
from fly_torch._checkpoints.packing import Packing
from fly_torch._nn.packed import Packed
from support import packers
from support.architectures import small_model
from support.folders import IDS, assert_logits, dense_model, edit_config, edit_tensors, read_tensors
from support.kernels import run_python
from support.twins import packed_names
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

pytestmark = pytest.mark.filterwarnings("ignore:.*stay dense")
UP = "model.layers.1.mlp.up_proj"


def packed_on_loading(dense, folder, *arguments, **options):
    dense.save_pretrained(folder)
    settings = fly_torch.FlyConfig(*arguments)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, **options)


@pytest.fixture
def saved(tmp_path):
    model = fly_torch.quantize_(dense_model(attention_bias=True), "int4")
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("arguments", [("int4",), ("int4", ["*.q_proj"], True)], ids=str)
def test_packing_on_loading_is_quantize(arguments, tmp_path):
    dense = dense_model(attention_bias=True, tie_word_embeddings=True)
    model = packed_on_loading(dense, tmp_path, *arguments)
    settings = fly_torch.FlyConfig(*arguments)
    ours = fly_torch.from_pretrained(tmp_path, quantization_config=settings)
    fly_torch.quantize_(dense, *arguments)
    for each in model, ours, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert each.state_dict().keys() == dense.state_dict().keys()
        assert_logits(each, dense, 0)
    assert '"format": "int4"' in repr(settings)


def test_no_dense_weight_outlives_its_packing(tmp_path, monkeypatch):
    convert, held = Packing.convert, []

    def watched(self, *args, **kwargs):
        held.append([key for key in self._groups if not self.model.get_parameter(key).is_meta])
        return convert(self, *args, **kwargs)

    monkeypatch.setattr(Packing, "convert", watched)
    model = packed_on_loading(dense_model(), tmp_path, "int4", dtype=torch.bfloat16)
    assert held == [[]] * 15
    assert model.lm_head.weight.dtype == model(IDS).logits.dtype == torch.bfloat16


def test_tied_weights_that_differ_stay_apart(tmp_path):
    dense = dense_model()
    dense.config.tie_word_embeddings = True
    dense.save_pretrained(tmp_path)
    settings = fly_torch.FlyConfig("int4", embeddings=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings)
    assert_logits(model, fly_torch.quantize_(dense, "int4", embeddings=True), 0)


def test_a_tied_weight_is_saved_once(tmp_path):
    model = fly_torch.quantize_(dense_model(tie_word_embeddings=True), "int4", embeddings=True)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    table = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert table.keys() == {key for key in model.state_dict() if not key.startswith("lm_head")}
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert again.lm_head.part0 is again.model.embed_tokens.part0
    assert_logits(again, model, 0)


def test_other_classes_open_what_we_save(saved, tmp_path):
    assert_logits(AutoModel.from_pretrained(tmp_path), saved.model, 0)
    model, report = AutoModelForSequenceClassification.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert report["missing_keys"] == {"score.weight"}
    assert type(model.score) is torch.nn.Linear
    assert_logits(model.model, saved.model, 0)


def test_a_new_head_stays_dense(tmp_path):
    dense_model().save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(
        tmp_path, quantization_config=fly_torch.FlyConfig("int4")
    )
    assert len(packed_names(model)) == 14
    assert model.score.weight.requires_grad
    assert 0.05 < model.score.weight.std() < 0.2


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_layers_may_be_offloaded(model_type, tmp_path):
    dense = dense_model(model_type, attention_bias=True, num_local_experts=4, num_experts_per_tok=2)
    names = [f"model.{each}" for each in ("embed_tokens", "layers.0", "norm", "rotary_emb")]
    places = dict.fromkeys([*names, "lm_head"], "cpu") | {"model.layers.1": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    assert_logits(
        packed_on_loading(dense, tmp_path / "dense", "int4", **options),
        fly_torch.quantize_(dense, "int4"),
        0,
    )
    dense.save_pretrained(tmp_path / "saved")
    for load in fly_torch.from_pretrained, AutoModelForCausalLM.from_pretrained:
        assert_logits(load(tmp_path / "saved", **options), dense, 0)
    model = fly_torch.from_pretrained(tmp_path / "saved", offload_buffers=True, **options)
    assert_logits(model, dense, 0)
    assert all(each.is_meta for each in model.model.layers[1].buffers())


def test_a_device_map_counts_packed_bytes(saved, tmp_path):
    room = 2 * sum(each.nbytes for each in saved.state_dict().values())
    model = fly_torch.from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": room})
    assert not any(each.is_meta for each in model.parameters())
    assert_logits(model, saved, 0)


def test_a_module_that_is_kept_in_float32(tmp_path):
    dense, _ = small_model("T5EncoderModel")
    fly_torch.quantize_(dense, "gguf_q8_0").save_pretrained(tmp_path)
    model = fly_torch.from_pretrained(tmp_path, dtype=torch.float16)
    block = model.encoder.block[0].layer[1].DenseReluDense
    assert (block.wi.weight.dtype, block.wo.weight.dtype) == (torch.float16, torch.float32)
    assert_logits(model, dense, 1e-2)


def test_a_model_that_is_dense_again_is_saved_as_any_other(saved, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in model.modules():
        if isinstance(each, Packed):
            each.unpack_()
    model.save_pretrained(tmp_path / "dense")
    assert "fly" not in (tmp_path / "dense/config.json").read_text()
    assert_logits(saved, AutoModelForCausalLM.from_pretrained(tmp_path / "dense"))


def _setting(**changes):
    return lambda folder: edit_config(folder, lambda it: it["quantization_config"].update(changes))


def _without(start):
    return lambda folder: edit_tensors(
        folder, lambda it: [it.pop(key) for key in list(it) if key.startswith(start)]
    )


BAD = {
    "version 3.*upgrade": _setting(version=3),
    "has rotation of": _setting(rotation=True),
    "has tied of": _setting(tied=[]),
    f"{UP}.part1 is missing": _without(f"{UP}.part1"),
    f"{UP}.packing is missing": _without(f"{UP}.packing"),
    f"lacks the tensors {UP}.weight": _without(UP),
    "the config gives .* the shape": lambda it: edit_config(it, lambda c: c.update(head_dim=16)),
    "is truncated": lambda it: (it / "model.safetensors").write_bytes(b"\xff" * 99),
}


@pytest.mark.parametrize("message", BAD)
def test_damage_to_what_we_save_is_named(message, saved, tmp_path):
    BAD[message](tmp_path)
    for load in fly_torch.from_pretrained, AutoModelForCausalLM.from_pretrained:
        with pytest.raises(ValueError, match=message):
            load(tmp_path)


def test_what_cannot_be_packed_is_named(tmp_path):
    with pytest.raises(ValueError, match="gguf_q4_k"):
        fly_torch.FlyConfig("gguf_q4_k")
    with pytest.raises(ValueError, match="names no module"):
        packed_on_loading(dense_model(), tmp_path, "int4", ["nothing"])
    settings = fly_torch.FlyConfig("int4")
    with pytest.raises(RuntimeError, match="mismatched"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings, head_dim=64)
    scheme = packers.SCHEMES["fp8"]
    stored = packers.stored(dense_model(), tmp_path, lambda it: packers.in_a_block(it) and scheme)
    stored.settings = {"quant_method": "unheard"}
    with pytest.raises(ValueError, match="quantised already"):
        AutoModelForCausalLM.from_pretrained(stored.write(tmp_path), quantization_config=settings)


def test_saving_keeps_the_documented_keys_and_the_config(saved, tmp_path):
    assert read_tensors(tmp_path / "model.safetensors").keys() == saved.state_dict().keys()
    assert not hasattr(saved.config, "quantization_config")


def test_transformers_raises_until_we_are_imported(tmp_path):
    model, _ = small_model("Gemma3ForConditionalGeneration")
    fly_torch.quantize_(model, "gguf_q8_0").save_pretrained(tmp_path)
    torch.save(model(IDS).logits, tmp_path / "logits.pt")
    run_python(f"""
        import pytest, torch, transformers
        for kind in transformers.AutoModelForCausalLM, transformers.Gemma3ForCausalLM:
            with pytest.raises(ValueError, match="import fly_torch"):
                kind.from_pretrained("{tmp_path}")
        import fly_torch
        model = transformers.AutoModelForCausalLM.from_pretrained("{tmp_path}")
        logits = model(torch.tensor({IDS.tolist()})).logits
        torch.testing.assert_close(logits, torch.load("{tmp_path}/logits.pt"))
    """)


@pytest.mark.parametrize("first", ["", pytest.param("fly_torch.FlyConfig", marks=pytest.mark.long)])
def test_we_may_be_imported_first(first, saved, tmp_path):
    run_python(f"""
        import fly_torch, warnings
        warnings.filterwarnings("error", "packed layers")
        {first}
        import transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("{tmp_path}")
        assert model.lm_head.format == "int4"
    """)
