"""The oracle is PEFT itself, on a dense model with the decoded weights."""

import copy
import dataclasses

import fly_torch
import peft
import pytest
import torch
import transformers
from fly_torch._integrations.disguises import packed_layers
from support.formats import BUILT_IN, random_parts
from support.kernels import run_python
from support.targets import call_packed
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.arange(3, 11)[None]
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 96,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES, attention_bias=True),
    "gpt2": transformers.GPT2Config(
        n_embd=64, n_layer=1, n_head=2, vocab_size=96, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    ),
    "gemma": transformers.GemmaConfig(**SIZES, head_dim=32),
    "falcon": transformers.FalconConfig(
        hidden_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=96
    ),
    "mixtral": transformers.MixtralConfig(**SIZES, num_local_experts=2),
}


def packed_model(kind="llama", embeddings=False):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[kind])).eval()
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(bias, std=0.1)
    return fly_torch.quantize_(model, "gguf_q8_0", embeddings=embeddings)


def dense_twin(packed):
    dense = type(packed)(copy.deepcopy(packed.config)).eval()
    dense.load_state_dict(packed.state_dict(), strict=False)
    for name, layer in packed_layers(packed).items():
        own = dense.get_submodule(name)
        is_flipped = isinstance(own, transformers.Conv1D)
        own.weight = nn.Parameter(layer.weight.t().contiguous() if is_flipped else layer.weight)
    return dense


def lora(targets="all-linear", **settings):
    return peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **settings)


def train(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.1, eps=1e-3)
    for _ in range(2):
        model.train()(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def trained(model, config):
    torch.manual_seed(1)
    return train(peft.get_peft_model(model, copy.deepcopy(config)))


@torch.no_grad()
def logits(model):
    return call_packed(model, input_ids=IDS).logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


ADAPTERS = {
    "all-linear": ("llama", False, lora()),
    "two layers": ("llama", False, lora(["q_proj", "v_proj"], bias="lora_only")),
    "dora": ("llama", False, lora(use_dora=True, lora_dropout=0.1)),
    "ia3": ("llama", False, peft.IA3Config(task_type="CAUSAL_LM")),
    "adalora": ("llama", False, peft.AdaLoraConfig(total_step=9, init_r=4, lora_alpha=99)),
    "whole head": ("llama", False, lora(["q_proj"], modules_to_save=["lm_head"])),
    "replicated": ("llama", False, lora(["q_proj"], layer_replication=[(0, 1), (0, 1)])),
    "embedding": ("llama", True, lora(["embed_tokens", "lm_head"])),
    "dora embedding": ("llama", True, lora(["embed_tokens"], use_dora=True)),
    "conv1d": ("gpt2", False, lora()),
    "conv1d dora": ("gpt2", False, lora(use_dora=True)),
    "conv1d ia3": ("gpt2", False, peft.IA3Config(task_type="CAUSAL_LM")),
    "tied and scaled": ("gemma", True, lora(["embed_tokens", "q_proj"])),
    "tied head": ("gemma", True, lora(["lm_head"])),
    "subclass": ("falcon", False, lora()),
}


@pytest.mark.parametrize(("kind", "embeddings", "config"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_trains_saves_and_merges_as_on_dense(kind, embeddings, config, tmp_path):
    base = packed_model(kind, embeddings)
    before, dense = logits(base), trained(dense_twin(base), config)
    model = trained(base, config)
    expected = logits(dense)
    assert (expected - before).abs().max() > 1e-3
    assert_close(logits(model), expected)

    model.save_pretrained(tmp_path)
    for other in (packed_model(kind, embeddings), dense_twin(packed_model(kind, embeddings))):
        assert_close(logits(peft.PeftModel.from_pretrained(other, tmp_path)), expected)

    adapted = [each.get_base_layer() for each in model.modules() if hasattr(each, "get_base_layer")]
    assert adapted and all(map(packed_layers, adapted))
    assert_close(logits(model.merge_and_unload()), expected)
    assert not any(map(packed_layers, adapted))


@pytest.mark.long
@pytest.mark.parametrize("format", BUILT_IN)
def test_every_format_merges_to_a_dense_layer(format):
    parts, order = random_parts(format, 128, 256, tame=True), torch.randperm(256)
    layer = fly_torch.PackedLinear(parts, format, torch.randn(128), (128, 256), order)
    weight, x = layer.weight, torch.randn(3, 256)
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(layer), config)
    adapter = model.base_model.model[0]
    with torch.no_grad():
        adapter.lora_B.default.weight *= 30 * weight.std()
        delta = adapter.lora_B.default.weight @ adapter.lora_A.default.weight
        adapted, merged = model(x), model.merge_and_unload()
    assert type(merged[0]) is nn.Linear
    torch.testing.assert_close(merged[0].weight, weight + delta)
    assert (merged(x) - adapted).norm() < 0.01 * (x @ delta.t()).norm()


@pytest.mark.parametrize("config", [lora(), lora(use_dora=True, lora_dropout=0.1)])
def test_no_decoded_weight_is_kept_for_backward(config):
    def large_floats_kept(model):
        kept = []
        model = peft.get_peft_model(model, copy.deepcopy(config)).train()
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            model(input_ids=IDS)
        # DoRA keeps an identity matrix of its own.
        shapes = [each.shape for each in kept if each.is_floating_point() and each.ndim == 2]
        return [each for each in shapes if sorted(each) in ([64, 128], [64, 96])]

    assert large_floats_kept(dense_twin(packed_model()))
    assert not large_floats_kept(packed_model())


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", lora()),
        ("gpt2", lora(use_dora=True)),
        ("gpt2", peft.IA3Config(task_type="CAUSAL_LM")),
        ("llama", peft.LoHaConfig(target_modules=["v_proj"], init_weights=False)),
        ("llama", peft.OFTConfig(target_modules=["q_proj"])),
    ],
)
def test_an_adapter_outlives_the_packing_of_its_base(kind, config):
    model = trained(dense_twin(packed_model(kind)), config)
    expected = logits(model)
    assert (expected - logits(packed_model(kind))).abs().max() > 1e-3
    assert packed_layers(fly_torch.quantize_(model, "gguf_q8_0", skip="*lm_head"))
    assert_close(logits(model), expected)
    assert_close(logits(model.merge_and_unload()), expected)


def test_a_users_own_adapter_class_merges():
    class Own(peft.tuners.lora.Linear):
        def merge(self, **_):
            self.base_layer.weight.data = self.base_layer.weight + self.get_delta_weight("default")

    config = lora(["q_proj"])
    config._register_custom_module({fly_torch.PackedLinear: Own})
    model = train(peft.get_peft_model(packed_model(), config))
    assert any(isinstance(each, Own) for each in model.modules())
    expected = logits(model)
    assert_close(logits(model.merge_and_unload()), expected)


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=pytest.mark.long), "gemma"])
def test_a_loaded_base_trains_and_its_merge_is_saved(kind, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    packed_model(kind, embeddings=True).save_pretrained(tmp_path / "base")
    targets = "all-linear" if kind == "gpt2" else ["q_proj", "lm_head"]
    model = trained(load(tmp_path / "base"), lora(targets))
    expected = logits(model)
    model.save_pretrained(tmp_path / "adapter")
    for opener in (load, peft.AutoPeftModelForCausalLM.from_pretrained):
        assert_close(logits(opener(tmp_path / "adapter")), expected)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(logits(load(tmp_path / "merged")), expected)
    assert_close(logits(fly_torch.from_pretrained(tmp_path / "merged")), expected)


def test_transformers_trainer_trains_an_adapter(tmp_path):
    packed_model().save_pretrained(tmp_path)
    model = peft.get_peft_model(fly_torch.from_pretrained(tmp_path), lora())
    before = model(input_ids=IDS, labels=IDS).loss
    settings = transformers.TrainingArguments(
        tmp_path / "run", max_steps=4, learning_rate=0.01, gradient_checkpointing=True, use_cpu=True
    )
    data = [{"input_ids": IDS[0], "labels": IDS[0]}]
    transformers.Trainer(model, settings, train_dataset=data).train()
    assert model(input_ids=IDS, labels=IDS).loss < before - 0.1
    again = peft.PeftModel.from_pretrained(packed_model(), tmp_path / "run/checkpoint-4")
    assert_close(logits(again), logits(model.eval()))


def test_merging_in_place_can_be_undone():
    model = packed_model()
    before = logits(model)
    model = trained(model, lora())
    adapted = logits(model)
    model.merge_adapter(safe_merge=True)
    assert_close(logits(model), adapted)
    with model.disable_adapter():
        assert_close(logits(model), before)
    assert_close(logits(model), adapted)
    assert all("lora_" in name for name, each in model.named_parameters() if each.requires_grad)


@pytest.mark.parametrize("mixed", [False, True])
def test_unloading_gives_the_packed_model_back(mixed):
    base = packed_model()
    before, kinds = logits(base), [*map(type, base.modules())]
    model = train(peft.get_peft_model(base, lora(["q_proj"]), mixed=mixed)).unload()
    assert [*map(type, model.modules())] == kinds
    assert torch.equal(logits(model), before)


def test_adapters_combine():
    results = []
    for base in (packed_model(), dense_twin(packed_model())):
        model = trained(base, lora())
        model.add_adapter("other", lora(["q_proj"], init_lora_weights=False))
        model.add_weighted_adapter(["default", "other"], [0.5, 2], "both", combination_type="cat")
        model.set_adapter("both")
        results.append(logits(model.merge_and_unload()))
    assert_close(*results)


def test_transformers_adds_and_loads_adapters(tmp_path):
    model = packed_model()
    before = logits(model)
    model.add_adapter(lora(modules_to_save=["lm_head"]))
    train(model).save_pretrained(tmp_path)
    other = packed_model()
    other.load_adapter(str(tmp_path))
    assert not torch.allclose(logits(model), before, atol=1e-3)
    assert_close(logits(other), logits(model))


def test_an_adapter_that_brings_its_own_embedding_gets_it(tmp_path):
    dense = dense_twin(packed_model(embeddings=True))
    nn.init.normal_(dense.model.embed_tokens.weight)
    dense = trained(dense, lora(["q_proj"]))
    dense.save_pretrained(tmp_path, save_embedding_layers=True)
    model = peft.PeftModel.from_pretrained(packed_model(embeddings=True), tmp_path)
    assert_close(logits(model), logits(dense))


def test_a_prompt_is_tuned_on_a_packed_embedding():
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, prompt_tuning_init="SAMPLE_VOCAB"
    )
    base = packed_model(embeddings=True)
    assert_close(logits(trained(dense_twin(base), config)), logits(trained(base, config)))


def test_preparing_for_training_turns_on_checkpointing():
    model = peft.prepare_model_for_kbit_training(packed_model())
    assert model.is_gradient_checkpointing
    assert_close(logits(trained(model, lora())), logits(trained(packed_model(), lora())))
    dense = peft.prepare_model_for_kbit_training(dense_twin(packed_model()))
    assert not dense.is_gradient_checkpointing


@pytest.mark.long
def test_all_linear_leaves_packed_experts_out(tmp_path):
    with pytest.warns(UserWarning, match="leaves out the experts"):
        model = trained(packed_model("mixtral"), lora())
    expected = logits(model)
    assert (expected - logits(packed_model("mixtral"))).abs().max() > 1e-3
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(packed_model("mixtral"), tmp_path)
    assert_close(logits(again.merge_and_unload()), expected)


def test_an_adapters_tensors_for_packed_experts_are_refused():
    model = peft.get_peft_model(packed_model("mixtral"), lora(["q_proj"]))
    state = {"base_model.model.model.layers.0.mlp.experts.lora_A.weight": torch.ones(8, 64)}
    with pytest.raises(ValueError, match="those experts are packed"):
        peft.set_peft_model_state_dict(model, state)


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("llama", lora(init_lora_weights="pissa"), "pissa"),
        ("llama", lora(init_lora_weights="olora"), "olora"),
        ("llama", peft.LoHaConfig(target_modules=["q_proj"]), "LOHA"),
        ("llama", lora([], target_parameters=["q_proj.weight"]), "target_parameters"),
        ("llama", lora(["q_proj"], trainable_token_indices=[1]), "trainable tokens"),
        ("gemma", lora(["embed_tokens"], ensure_weight_tying=True), "ensure_weight_tying"),
        ("mixtral", lora(["q_proj", "w1", "w3"]), "packed experts"),
        ("mixtral", lora(["q_proj"], target_parameters=["experts.down_proj"]), "packed experts"),
        ("mixtral", lora(["q_proj"], modules_to_save=["experts"]), "packed experts"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(kind, config, message):
    model = packed_model(kind, embeddings=True)
    before = logits(model)
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(model, config)
    assert torch.equal(logits(model), before)


def _config_of(method):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    fields = {each.name for each in dataclasses.fields(kind)}
    settings = {"num_virtual_tokens": 4, "total_step": 9, "adapter_len": 2, "adapter_layers": 1}
    settings |= {"encoder_hidden_size": 8, "vector_length": 16}
    settings = {name: value for name, value in settings.items() if name in fields}
    return kind(task_type="CAUSAL_LM", **settings)


@pytest.mark.long
@pytest.mark.parametrize("method", peft.PEFT_TYPE_TO_CONFIG_MAPPING, ids=lambda each: each.value)
def test_every_method_agrees_with_dense_or_is_refused(method):
    base = packed_model(embeddings=True)
    base.config.use_cache = False
    try:
        config = _config_of(method)
        dense = trained(dense_twin(base), config)
    except Exception as error:
        pytest.skip(f"its defaults do not work on a dense model: {error}")
    try:
        model = trained(base, config)
    except ValueError as error:
        assert "packed" in str(error)
        return
    assert_close(logits(model), logits(dense))
    if hasattr(dense, "merge_and_unload") and method != "SHADOW":
        assert_close(logits(model.merge_and_unload()), logits(dense.merge_and_unload()))


@pytest.mark.long
def test_peft_may_be_imported_first():
    run_python("""
        from peft import LoraConfig, get_peft_model
        import fly_torch, torch
        model = fly_torch.quantize_(torch.nn.Sequential(torch.nn.Linear(64, 64)), "gguf_q8_0")
        assert get_peft_model(model, LoraConfig(target_modules="all-linear")).targeted_module_names
    """)
