"""A checkpoint's files, tensors and config as people have them, and as they get damaged."""

import json
import random
import shutil
import struct

import fly_torch
import pytest
import safetensors.torch
import torch
import transformers
from support import packers
from support.folders import assert_logits, dense_model, edit_config, edit_tensors, read_tensors

UP = "model.layers.1.mlp.up_proj"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    torch.manual_seed(0)
    scheme, folder = packers.gptq(), tmp_path_factory.mktemp("dense")
    return packers.stored(dense_model(), folder, lambda key: packers.in_a_block(key) and scheme)


@pytest.fixture(scope="module")
def twin(stored):
    return stored.twin()


@pytest.fixture
def folder(stored, tmp_path):
    return stored.write(tmp_path)


def split(folder, base="model"):
    """A layer's tensors lie in both files. Gives the index's table."""
    tensors, table = read_tensors(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for number in (1, 2):
        name, keys = f"{base}-0000{number}-of-00002.safetensors", sorted(tensors)[number - 1 :: 2]
        safetensors.torch.save_file({key: tensors[key] for key in keys}, folder / name)
        table |= dict.fromkeys(keys, name)
    return table


def index(folder, table, name=INDEX):
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": table}))


def with_stale_copy(folder, in_file):
    """Of a tensor that the other file has."""
    table = split(folder)
    path = folder / f"model-0000{in_file}-of-00002.safetensors"
    key = next(key for key in table if table[key] != path.name and "scales" in key)
    tensors = read_tensors(path) | {key: read_tensors(folder / table[key])[key] * 3}
    safetensors.torch.save_file(tensors, path)
    index(folder, table)


def beside_stale_shards(folder):
    good = (folder / "model.safetensors").read_bytes()
    edit_tensors(folder, lambda it: it[f"{UP}.scales"].mul_(3))
    index(folder, split(folder))
    (folder / "model.safetensors").write_bytes(good)


def renamed(name, **config):
    def change(folder):
        (folder / "model.safetensors").rename(folder / name)
        edit_config(folder, lambda it: it.update(config))

    return change


def settings_in_a_side_file(folder):
    settings = edit_config(folder, lambda it: it.pop("quantization_config"))
    del settings["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(settings), "utf-8-sig")
    shutil.copy(folder / "model.safetensors", folder / "optimizer.safetensors")
    renamed("gptq_model-4bit-64g.safetensors")(folder)


def encoded(encoding):
    def change(folder):
        text = json.dumps(json.loads((folder / "config.json").read_text()), indent="\t")
        (folder / "config.json").write_text(text, encoding, newline="\r\n")

    return change


def added(tensors, **config):
    def change(folder):
        edit_tensors(folder, lambda it: it.update(tensors))
        edit_config(folder, lambda it: it.update(config))

    return change


def removed(start):
    return lambda folder: edit_tensors(
        folder, lambda it: [it.pop(key) for key in list(it) if key.startswith(start)]
    )


def copied(old, new, **config):
    def change(folder):
        tensors = read_tensors(folder / "model.safetensors")
        copies = {key.replace(old, new): it for key, it in tensors.items() if old in key}
        added(copies, **config)(folder)

    return change


def without_prefix(folder):
    edit_tensors(folder, lambda it: it.update({k.removeprefix("model."): it.pop(k) for k in [*it]}))


def configured(**changes):
    return added({}, **changes)


def written(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def with_header(shape, end):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}
    header = json.dumps({"model.norm.weight": entry}).encode()
    return written("model.safetensors", struct.pack("<Q", len(header)) + header)


def truncated(name, size):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:size])


GOOD = {
    "split": lambda it: index(it, split(it)),
    "split with no index": split,
    "split under another name": lambda it: index(it, split(it, "w"), "w.safetensors.index.json"),
    "an index of other tensors": lambda it: index(it, {n: n for n in split(it).values()}),
    "an index of other files": lambda it: index(it, dict.fromkeys(split(it), "old.safetensors")),
    "stale shards": beside_stale_shards,
    "a stale copy that nothing reads": lambda it: with_stale_copy(it, 1),
    "another name": renamed("4bit.safetensors"),
    "a name in the config": renamed("w.safetensors", transformers_weights="w.safetensors"),
    "a side file": settings_in_a_side_file,
    "a byte order mark": encoded("utf-8-sig"),
    "UTF-16": encoded("utf-16"),
    "no architectures": configured(architectures=None),
    "no prefix": without_prefix,
    "frequencies": added({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}),
    "a bias of zeros": added({"lm_head.bias": torch.zeros(96), f"{UP}.bias": torch.zeros(128)}),
    "a packed drafter": copied("model.layers.1.", "mtp.layers.0."),
    "a drafter as a last layer": copied("layers.1.", "layers.2.", num_nextn_predict_layers=1),
}
BAD = {
    "model.safetensors is truncated": truncated("model.safetensors", -100),
    "safetensors is truncated or": truncated("model.safetensors", 0),
    "config.json is truncated": truncated("config.json", -5),
    "it is no JSON object": written("config.json", b"[]"),
    "json is truncated or damaged": written("config.json", b"[" * 100_000),
    "damaged.*too large": written("model.safetensors", struct.pack("<Q", 1 << 60) + b"{}"),
    "damaged.*incomplete metadata": with_header([1 << 40], 1 << 42),
    "truncated or damaged": with_header([0, 1 << 63], 0),
    "pickled": renamed("pytorch_model.bin"),
    "needs a weight_map": lambda it: index(it, list(split(it))),
    "lies outside": lambda it: index(it, dict.fromkeys(split(it), "../model.safetensors")),
    "has no model-00002-of-00002": lambda it: (
        index(it, split(it)),
        (it / "model-00002-of-00002.safetensors").unlink(),
    ),
    "different tensors named": lambda it: with_stale_copy(it, 2),
    "num_hidden_layers of 1000000000": configured(num_hidden_layers=10**9),
    "gives .* the shape": configured(vocab_size=10**12),
    "gives it no weights": configured(intermediate_size=0),
    "cannot read the config": configured(hidden_size="128"),
    "model type `unheard`": configured(model_type="unheard"),
    "has no settings": configured(quantization_config=None),
    "lacks the tensors model.layers.2": configured(num_hidden_layers=3),
    "layers.1.* is packed, but is no linear layer": configured(num_hidden_layers=1),
    f"lacks the tensors {UP}.weight": removed(UP),
    "lacks the tensors model.norm.weight": removed("model.norm"),
    "lacks the tensors lm_head.weight": removed("lm_head"),
    f"{UP}.weight is stored packed too": added({f"{UP}.weight": torch.ones(128, 128)}),
    "are both model.norm.weight": added({"norm.weight": torch.ones(128)}),
    "q_norm.weight belongs to": added({"model.layers.0.self_attn.q_norm.weight": torch.ones(32)}),
    "lm_head.bias belongs to": added({"lm_head.bias": torch.ones(96)}),
    "lm_head.weight to be floats": added({"lm_head.weight": torch.ones(96, 128).char()}),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", GOOD)
def test_a_folder_as_people_have_it(kind, folder, twin):
    GOOD[kind](folder)
    assert_logits(fly_torch.from_pretrained(folder), twin)


@pytest.mark.parametrize("message", BAD)
def test_a_bad_folder_is_named(message, folder):
    BAD[message](folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        fly_torch.from_pretrained(folder)


def test_a_part_that_the_model_lacks_is_left_out_by_name(folder, twin):
    copied(UP, "medusa_head.0")(folder)
    with pytest.warns(UserWarning, match="has no part for medusa_head.0"):
        assert_logits(fly_torch.from_pretrained(folder), twin)


def test_settings_may_lie_in_the_text_config(tmp_path):
    text = dense_model().config.to_dict()
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "intermediate_size": 32}
    config = transformers.LlavaConfig(text_config=text, vision_config=vision)
    scheme = packers.awq()
    stored = packers.stored(
        transformers.LlavaForConditionalGeneration(config),
        tmp_path,
        lambda key: packers.in_a_block(key) and key.startswith("language_model") and scheme,
    )
    edit_config(
        stored.write(tmp_path),
        lambda it: it["text_config"].update(quantization_config=it.pop("quantization_config")),
    )
    assert_logits(fly_torch.from_pretrained(tmp_path), stored.twin())


def _changed_tensor(tensors, choice):
    key = choice.choice(sorted(tensors))
    tensor = tensors.pop(key).contiguous()
    changes = [
        {},
        {key: tensor[:-1]},
        {key: tensor[None]},
        {key: tensor.flatten()},
        {key: torch.cat([tensor, tensor], -1)},
        {key: tensor.view(torch.int8)},
        {key: tensor.double()},
        {f"{key}s": tensor},
        {key: tensor, f"{key}_extra": tensor.clone()},
    ]
    tensors |= choice.choice(changes)


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 440), marks=pytest.mark.long)])
def test_one_changed_tensor_gives_the_right_logits_or_our_error(seeds, stored, twin, tmp_path):
    for seed in seeds:
        changed = stored.copy()
        _changed_tensor(changed.tensors, random.Random(seed))
        try:
            model = fly_torch.from_pretrained(changed.write(tmp_path))
        except ValueError as error:
            assert any(part in str(error) for part in ("model.", "lm_head")), seed
        else:
            assert_logits(model, twin)


@pytest.mark.parametrize(
    "changes",
    [
        {"rms_norm_eps": 0.5},
        {"hidden_act": "relu"},
        {
            "rope_parameters": None,
            "rope_theta": 7.0,
            "rope_scaling": {"type": "linear", "factor": 4.0},
        },
        {"dtype": None, "torch_dtype": "float32"},
        {"tie_word_embeddings": True},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_config_is_read_as_transformers_reads_it(changes, stored, folder):
    configured(**changes)(folder)
    (folder / "dense").mkdir()
    (folder / "dense/config.json").write_text(json.dumps(stored.config | changes))
    safetensors.torch.save_file(stored.decoded, folder / "dense/model.safetensors")
    assert_logits(fly_torch.from_pretrained(folder), stored.kind.from_pretrained(folder / "dense"))


def test_the_options_are_transformers_own(folder, twin):
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    for options in {"use_cache": False}, {"config": config}:
        assert fly_torch.from_pretrained(folder, **options).config.use_cache is False
    assert config.quantization_config["quant_method"] == "gptq"
    assert len(fly_torch.from_pretrained(folder, num_hidden_layers=1).model.layers) == 1

    inner = shutil.copytree(folder, folder / "inner")
    renamed("model.fp16.safetensors")(inner)
    (inner / "model.safetensors").write_bytes(b"")
    (inner / "generation_config.json").write_text('{"eos_token_id": 7}', "utf-8-sig")
    model, report = fly_torch.from_pretrained(
        folder,
        config=inner / "config.json",
        subfolder="inner",
        variant="fp16",
        attn_implementation="eager",
        output_loading_info=True,
        device_map="auto",
        disable_mmap=True,
        low_cpu_mem_usage=True,
        trust_remote_code=True,
    )
    (inner / "model.fp16.safetensors").write_bytes(b"")
    assert (model.config._attn_implementation, model.generation_config.eos_token_id) == ("eager", 7)
    assert not any(report.values())
    assert_logits(model, twin)


def test_keys_are_mapped_as_the_user_says(folder, twin):
    edit_tensors(folder, lambda it: it.update({k.replace("mlp", "ffn"): it.pop(k) for k in [*it]}))
    assert_logits(fly_torch.from_pretrained(folder, key_mapping={"ffn": "mlp"}), twin)


def test_a_model_is_saved_over_the_files_that_it_maps(folder, twin):
    model = fly_torch.from_pretrained(folder, repack=False)
    model.save_pretrained(folder)
    for each in model, fly_torch.from_pretrained(folder):
        assert_logits(each, twin)
