"""`compile_` on models that generate. The reference is the same model's own `generate`."""

import copy
import gc
import io
import warnings
import weakref

import fly_torch
import peft
import pytest
import torch
import transformers
from fly_torch import _C
from fly_torch._frontend.trace import trace
from fly_torch._integrations.generation import caches
from support.architectures import CLASSES, small_model
from support.captures import capture_on_cpu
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
from support.targets import DEVICES, runner_for

pytestmark = pytest.mark.filterwarnings("error:.*at full speed")


class Streamer(list):
    put = list.append

    def end(self):
        self.append(None)


@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_serves_every_layer_and_length_and_way_of_generating(device, monkeypatch):
    monkeypatch.setattr(caches, "GROWTH", 8)
    (fast, plain), before = pair("llama", device), graphs()

    def check(inputs, **options):
        assert_alike(generate(fast, inputs, **options), generate(plain, inputs, **options))

    check(prompt(5, 1, device))
    check(prompt(1, 1, device), do_sample=True, top_k=5)
    with torch.inference_mode():
        check(
            prompt(21, 1, device),
            stopping_criteria=[lambda ids, _: ids[:, 0] * 0 + ids.shape[1] > 23],
        )

    streamer, inputs = Streamer(), prompt(4, 1, device)
    first = generate(fast, inputs, streamer=streamer)
    assert [int(each) for each in streamer[1:-1]] == first.sequences[0, 4:].tolist()
    name, cache = next((k, v) for k, v in first.items() if isinstance(v, transformers.Cache))
    assert type(cache) is transformers.DynamicCache
    assert cache.get_seq_length() == 9
    more = {"input_ids": torch.cat([first.sequences, inputs["input_ids"]], dim=1)}
    assert_alike(generate(fast, more, **{name: cache}), generate(plain, more))
    assert graphs() == before + 1

    check(prompt(6, 3, device))
    check(prompt(9, 2, device), num_beams=2)
    assert graphs() == before + 2
    if device == "cpu":
        # Five kernels for a layer's seven products and attention, and the embedding and the head.
        assert launches_in_a_step(plain, inputs) >= 7 * LAYERS
        assert launches_in_a_step(fast, inputs) == 5 * LAYERS + 2

        # Python runs for the prompt and one token, and for one more when the buffers grow.
        calls, forward = [], type(fast.model).forward
        with monkeypatch.context() as patch:
            patch.setattr(
                type(fast.model), "forward", lambda *a, **k: calls.append(1) or forward(*a, **k)
            )
            generate(fast, prompt(2), max_new_tokens=14)
        assert len(calls) == 3

        replays = capture_on_cpu(monkeypatch)
        check(prompt(2), max_new_tokens=14, do_sample=True)
        check(prompt(9, 2), num_beams=2)
        assert replays == [5, 6, 4]

        # No cycle holds a graph, which the collector could then free in the midst of a capture.
        gc.disable()
        try:
            cache = next(v for v in generate(fast, inputs).values() if isinstance(v, type(cache)))
            buffer = weakref.ref(cache.layers[0].keys._base)
            del cache
            assert buffer() is None
        finally:
            gc.enable()


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_no_new_length_compiles_a_kernel(device, count_compiled, monkeypatch):
    monkeypatch.setattr(caches, "GROWTH", 8)
    model = fly_torch.compile_(tiny("llama", device).bfloat16())
    generate(model, prompt(5, 1, device))
    before = count_compiled()
    for length in (*range(1, 200, 9), 2, 3, 300, 700):
        generate(model, prompt(length, 1, device), max_new_tokens=3)
    assert count_compiled() == before > 0


@pytest.mark.parametrize(("kind", "ours"), [("llama", 5), ("qwen3", 6), ("gemma3_text", 8)])
def test_a_layer_is_at_most_eight_launches(kind, ours):
    model, steps = tiny(kind).bfloat16(), []

    def run_block(block, args, kwargs, _):
        steps.append(lambda: type(block).forward(block, *args, **kwargs))
        return steps[-1]()

    @torch.no_grad()
    def launches_on(target):
        kernels = []

        def run_kernel(call):
            kernels.extend(_C.sources_of(call.description, target, call.example()).kernels)
            return runner_for(target)(call)

        result, fallbacks = trace(steps[0], (), run_kernel, chip=target)
        expected = steps[0]().float()
        assert (result - expected).norm() < 0.03 * expected.norm()
        return len(kernels), fallbacks

    fly_torch.compile_(model)._fly_generation.compiler.run = run_block
    generate(model, prompt(1), max_new_tokens=2)
    assert launches_on("cpu") == launches_on("gfx942") == (ours, [])


@pytest.mark.parametrize("device", DEVICES)
def test_the_end_is_looked_for_late_unless_the_cache_is_returned(device, monkeypatch):
    library = transformers.generation.utils
    check = getattr(library, "DeferredStopCheck", None)
    if check is None:
        pytest.skip("this transformers always waits for the device")
    (fast, plain), inputs, asked = pair("llama", device), prompt(3, 1, device), []
    tokens = generate(plain, inputs).sequences[:, :7]
    options = {"max_new_tokens": 9, "eos_token_id": int(tokens[0, -1])}
    expected = plain.generate(**inputs, **options)
    assert expected.shape[1] <= 7

    def is_supported(own, *args, original=check.is_supported, **kwargs):
        asked.append(original(torch.device("cuda"), *args, **kwargs))
        return original(own, *args, **kwargs)

    monkeypatch.setattr(check, "is_supported", is_supported)
    assert torch.equal(fast.generate(**inputs, **options), expected)
    kept = generate(fast, inputs, **options)
    assert torch.equal(kept.sequences, expected)
    name = next(k for k, v in kept.items() if isinstance(v, transformers.Cache))
    cache = transformers.DynamicCache()
    assert torch.equal(fast.generate(**inputs, **options, **{name: cache}), expected)
    assert cache.get_seq_length() == expected.shape[1] - 1
    assert asked == [True, False, True]


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_sliding_windows(device):
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    fast, plain = pair("gemma3_text", device, sliding_window=4, layer_types=layers)
    for inputs, beams in ((prompt(2, 1, device), 1), (prompt(9, 2, device), 2)):
        assert_alike(*(generate(each, inputs, num_beams=beams) for each in (fast, plain)))


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_an_adapter_can_be_switched_off(device):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    plain, inputs = peft.get_peft_model(tiny("llama", device), config).eval(), prompt(5, 1, device)
    fast = fly_torch.compile_(copy.deepcopy(plain))
    adapted = generate(fast, inputs)
    assert_alike(adapted, generate(plain, inputs))
    with fast.disable_adapter(), plain.disable_adapter():
        base = generate(fast, inputs)
        assert_alike(base, generate(plain, inputs))
    assert not torch.allclose(base.logits[-1], adapted.logits[-1], atol=0.1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_cache": False}, "no cache"),
        ({"output_hidden_states": True}, "output_hidden_states is on"),
        ({"cache_implementation": "static"}, "StaticCache"),
    ],
)
def test_what_cannot_be_fast_is_right_and_says_why_once(options, reason):
    (fast, plain), inputs = pair(), prompt(4)
    with pytest.warns(UserWarning, match=reason) as said:
        results = [generate(fast, inputs, **options) for _ in range(2)]
    assert sum(reason in str(each.message) for each in said) == 1
    assert_alike(results[1], generate(plain, inputs, **options))


def test_a_layer_that_cannot_be_traced_still_runs():
    (fast, plain), inputs, seen = pair(), prompt(4), []

    def hook(*_):
        torch._dynamo.graph_break()
        seen.append(True)

    fast.model.layers[0].mlp.register_forward_hook(hook)
    with pytest.warns(UserWarning, match="DecoderLayer cannot be compiled|0.mlp has hooks") as said:
        assert_alike(generate(fast, inputs), generate(plain, inputs))
    assert sum("full speed" in str(each.message) for each in said) == 2
    assert len(seen) == 6


def test_the_model_is_otherwise_as_it_was():
    (fast, plain), inputs, file = pair(), prompt(4), io.BytesIO()
    assert fly_torch.compile_(fast) is fast
    assert list(fast.state_dict()) == list(plain.state_dict())
    torch.save(fast, file)
    file.seek(0)
    for twin in (copy.deepcopy(fast), torch.load(file, weights_only=False)):
        assert torch.equal(twin(**inputs).logits, plain(**inputs).logits)
        twin.model.norm.weight.data.zero_()
        assert not generate(twin, inputs, max_new_tokens=1).logits[0].any()


def test_any_module_compiles_its_like_blocks_once():
    class Stack(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(Block() for _ in range(LAYERS))

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)

        def forward(self, x):
            return x + self.gate(x).relu() * self.up(x)

    model, x, before = fly_torch.quantize_(Stack(), "int4"), torch.randn(2, 128), graphs()
    with torch.no_grad():
        expected = model(x)
        assert fly_torch.compile_(model) is model
        launches = _C.launch_count()
        torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-4)
    assert (graphs() - before, _C.launch_count() - launches) == (1, LAYERS)


def test_a_module_whose_like_blocks_are_a_small_part_is_compiled_whole():
    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = (torch.nn.Linear(128, 128) for _ in range(3))
            self.ends = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.ReLU()) for _ in range(2))

        def forward(self, x):
            return self.ends[1](self.down(self.ends[0](self.gate(x)) * self.up(x)))

    model, x = fly_torch.quantize_(Gated(), "int4"), torch.randn(2, 128)
    with torch.no_grad():
        expected, launches = model(x), _C.launch_count()
        torch.testing.assert_close(fly_torch.compile_(model)(x), expected, atol=1e-4, rtol=1e-4)
    assert _C.launch_count() - launches == 2


def test_what_is_no_module_is_refused():
    with pytest.raises(TypeError, match="Module, not a function"):
        fly_torch.compile_(lambda x: x)


@pytest.mark.long
@pytest.mark.parametrize("name", [each for each in CLASSES if each.endswith("ForCausalLM")])
def test_every_architecture_generates_as_before(name):
    inputs = prompt(7, 2)
    try:
        plain, _ = small_model(name)
        expected = generate(plain, inputs)
    except Exception as error:
        pytest.skip(f"transformers does not build it small, or generate from it: {error}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_alike(generate(fly_torch.compile_(plain), inputs), expected)
