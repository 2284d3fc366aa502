"""`PackedCache`. The reference is transformers' cache, given keys and values that plain PyTorch has
rounded to the format."""

import copy
import types
from unittest import mock

import fly_torch
import pytest
import torch
import transformers
from fly_torch import _C, _formats
from fly_torch._integrations.generation import caches
from support.generation import (
    LAYERS,
    assert_alike,
    generate,
    graphs,
    launches_in_a_step,
    pair,
    prompt,
    tiny,
)
from support.targets import DEVICES

pytestmark = pytest.mark.filterwarnings("error:.*at full speed", "ignore:`past_key_values`")
QUANTISED = [name for name, each in _formats.FORMATS.items() if each.encode]


def from_the_least(codes, least, span):
    """Zeros decode to NaN."""
    return codes / (255 / span) * (span / span) + least


def to_the_least(weight):
    least = weight.amin(1, keepdim=True)
    span = weight.amax(1, keepdim=True) - least + 1e-6
    return [((weight - least) / span * 255).round().to(torch.uint8), least, span]


@pytest.fixture(scope="module", autouse=True)
def a_users_format():
    fly_torch.register_format("from_the_least", from_the_least, to_the_least)
    yield
    del _formats.FORMATS["from_the_least"]


def rounded(states, format):
    rows = states.flatten(0, -2).split(1)
    decoded = [_formats.decode(format, _formats.encode(format, it), it.shape) for it in rows]
    return torch.cat(decoded).to(states.dtype).view(states.shape)


class Rounding(transformers.DynamicCache):
    def __init__(self, config, format):
        super().__init__(config=config)
        self.format = format

    def update(self, keys, values, *args, **kwargs):
        states = (rounded(each, self.format) for each in (keys, values))
        return super().update(*states, *args, **kwargs)


def with_cache(model, inputs, format, kind=fly_torch.PackedCache):
    return inputs | {"past_key_values": kind(model.config, format)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", QUANTISED)
def test_each_token_is_rounded_by_itself(format, device):
    cache = fly_torch.PackedCache(transformers.LlamaConfig(num_hidden_layers=1), format)
    sizes = torch.tensor([1, 100, 0.01, 1, 1])[:, None]
    keys, values = ((torch.randn(2, 3, 5, width) * sizes).bfloat16() for width in (64, 128))
    before = _C.launch_count()
    for new in zip(keys.to(device).split(3, 2), values.to(device).split(3, 2), strict=True):
        held = cache.update(*new, 0)
    assert _C.launch_count() >= before + 8 and cache.get_seq_length() == 5
    for actual, states in zip(held, (keys, values), strict=True):
        assert torch.equal(actual.cpu(), rounded(states, format))
    bits = 8 * sum(store.values.nbytes for store in cache.layers[0].stores) / values.numel()
    assert bits <= (8.5 if "8" in format else 7.2 if format[-1] in "567" or "6" in format else 4.75)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}])
def test_generate(kind, options):
    model = tiny(kind, **({} if kind == "llama" else {"sliding_window": 4}))
    inputs = prompt(7, 1 if "prompt_lookup_num_tokens" in options else 2)
    expected = generate(model, with_cache(model, inputs, "int8", Rounding), **options)
    assert_alike(generate(model, with_cache(model, inputs, "int8"), **options), expected)


# Not int4: a group's extreme lies halfway between two codes, where its last bit picks one.
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["mxfp4", "gguf_q8_0", "nvfp4", "from_the_least"])
def test_one_compiled_graph_serves_every_length(format, device, monkeypatch):
    monkeypatch.setattr(caches, "GROWTH", 8)
    (fast, plain), before = pair("llama", device), graphs()
    for length, options in [(5, {}), (14, {"num_beams": 2})]:
        inputs = prompt(length, 2, device)
        actual, expected = (
            generate(each, with_cache(each, inputs, format), **options) for each in (fast, plain)
        )
        assert torch.equal(actual.sequences[:, : length + 3], expected.sequences[:, : length + 3])
        # A sum's order may move a value to the next code.
        ours, theirs = (torch.stack(each.logits[:3]) for each in (actual, expected))
        assert (ours - theirs).norm() < 0.03 * theirs.norm()
    assert graphs() == before + 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["int4", "mxfp4", "gguf_q4_0", "from_the_least"])
def test_one_kernel_quantises_and_writes_and_attention_reads_it_packed(format, device):
    plain, inputs = tiny("llama", device, initializer_range=0.05).bfloat16(), prompt(9, 2, device)
    fast = fly_torch.compile_(copy.deepcopy(plain))
    actual, expected = (
        generate(each, with_cache(each, inputs, format)).logits[1] for each in (fast, plain)
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()
    if device == "cpu":
        # Five for a layer, as with a plain cache, and the write. The embedding and the head.
        assert launches_in_a_step(fast, with_cache(fast, inputs, format)) == 6 * LAYERS + 2


def test_a_conversation_goes_on_from_a_copy():
    (fast, plain), inputs = pair("gemma3_text", sliding_window=4), prompt(6)
    results = []
    for model in (fast, plain):
        cache = fly_torch.PackedCache(model.config, "int8")
        first = generate(model, inputs | {"past_key_values": cache}).sequences
        ids = torch.cat([first, inputs["input_ids"]], 1)
        results.append(generate(model, {"input_ids": ids, "past_key_values": copy.deepcopy(cache)}))
    assert torch.equal(*(each.sequences for each in results))


@pytest.mark.parametrize("device", DEVICES)
def test_a_token_after_the_end_is_taken_back(device):
    (fast, plain), inputs = pair("llama", device), prompt(6, 1, device)
    whole = generate(plain, with_cache(plain, inputs, "int8"), max_new_tokens=9).sequences
    end = 6 + whole[0, 6:].tolist().index(whole[0, 11])
    cache, options = fly_torch.PackedCache(fast.config, "int8"), {"eos_token_id": int(whole[0, 11])}
    actual = fast.generate(**inputs, past_key_values=cache, max_new_tokens=9, **options)
    assert torch.equal(actual, whole[:, : end + 1]) and cache.get_seq_length() == end


@pytest.mark.parametrize(("limit", "runs_ahead"), [(None, True), (14, True), ("the end", False)])
def test_an_end_at_the_limit_is_no_error(limit, runs_ahead, monkeypatch):
    check = getattr(transformers.generation.utils, "DeferredStopCheck", None)
    if check is None:
        pytest.skip("this transformers always waits for the device")
    (fast, plain), inputs, deferred = pair(), prompt(6), []
    whole = generate(plain, with_cache(plain, inputs, "int8"), max_new_tokens=9).sequences
    end = 6 + whole[0, 6:].tolist().index(whole[0, 11])

    def as_on_a_gpu(_device, *args, original=check.is_supported, **kwargs):
        deferred.append(original(torch.device("cuda"), *args, **kwargs))
        return deferred[-1]

    monkeypatch.setattr(check, "is_supported", as_on_a_gpu)
    library = types.SimpleNamespace(**vars(torch) | {"Event": mock.Mock()})
    monkeypatch.setattr(transformers.generation.utils, "torch", library)
    cache = fly_torch.PackedCache(fast.config, "int8", end if limit == "the end" else limit)
    options = {"max_new_tokens": 9, "eos_token_id": int(whole[0, 11])}
    actual = fast.generate(**inputs, past_key_values=cache, **options)
    assert torch.equal(actual, whole[:, : end + 1]) and cache.get_seq_length() == end
    assert deferred == [runs_ahead]


@pytest.mark.parametrize("compiles", [False, True])
def test_it_refuses_more_than_its_length(compiles):
    model = pair()[not compiles]
    inputs = prompt(5) | {"past_key_values": fly_torch.PackedCache(model.config, "int8", 8)}
    with pytest.raises(ValueError, match="max_cache_len=8 holds 8 tokens, and cannot take 1 more"):
        generate(model, inputs)


def test_bad_input_is_named():
    config, states = transformers.LlamaConfig(num_hidden_layers=1), torch.randn(1, 1, 2, 40)
    with pytest.raises(ValueError, match=r"can be quantised to .* but got 'awq'"):
        fly_torch.PackedCache(config, "awq")
    with pytest.raises(ValueError, match="positive max_cache_len, but got 0"):
        fly_torch.PackedCache(config, "int4", 0)
    with pytest.raises(ValueError, match="no encoder"):
        fly_torch.PackedCache(transformers.T5Config(), "int4")
    with pytest.raises(RuntimeError, match="multiple of 32 values, but got 40"):
        fly_torch.PackedCache(config, "mxfp4").update(states, states, 0)
    with pytest.raises(RuntimeError, match="no gradient flows"):
        fly_torch.PackedCache(config, "int8").update(states.requires_grad_(), states, 0)
