import fly_torch
import pytest
import torch
from fly_torch import _C
from fly_torch.__main__ import _main
from fly_torch._frontend.trace import import_kernel, trace
from fly_torch._tools import tune
from fly_torch._tools.workloads import WORKLOADS
from support.kernels import run_python
from support.targets import DEVICES


def a_product():
    calls = []
    make, decode = WORKLOADS["int4"]
    args = torch.zeros(16, 2048).bfloat16(), *make(4096, 2048, "cpu")
    trace(lambda x, *p: x @ decode(*p).t(), args, lambda c: calls.append(c) or c.allocate_outputs())
    return calls[0]


def test_a_kept_variant_takes_the_defaults_place_on_that_card_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("FLY_TORCH_CACHE", str(tmp_path))
    call, card, other = a_product(), "gfx942:processors=37", "gfx942:processors=39"
    text = import_kernel(call, card)[0]
    _C.keep_variant(text, card, 5)
    (entry,) = tmp_path.iterdir()
    default = _C.compile(text, card).binary
    assert default not in entry.read_bytes()
    kept = entry.read_bytes()[-4096:-1024]
    assert kept in _C.build_executable(call.description, card, [call.example()])
    untuned = _C.build_executable(call.description, other, [call.example()])
    assert _C.compile(text, other).binary in untuned
    _C.keep_variant(text, card, 0)
    assert default in entry.read_bytes()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("second_time", "winner"), [(7.0, 2), (9.9, 0)])
def test_a_winner_is_kept_if_it_wins_twice(second_time, winner, device, monkeypatch):
    place, rows = torch.zeros(0, device=device).device, 43 + winner
    layer = fly_torch.quantize_(torch.nn.Sequential(torch.nn.Linear(256, rows)), "int4").to(place)
    x = torch.randn(3, 256, device=place)
    with torch.no_grad():
        layer(x)
    first = tune.products_run(place)[-1]
    assert [3, 256] in [each.sizes for each in first.inputs] and "fly.contract" in first.kernels[0]

    times, kept = iter([10.0, 11.0, 7.0, 10.0, second_time]), []

    def run_once(calls, _device):
        before = _C.launch_count()
        assert calls[0]().shape == (3, rows) and _C.launch_count() == before + 1
        return next(times)

    monkeypatch.setattr(tune.tuning, "_VARIANTS", 3)
    monkeypatch.setattr(tune.timing, "device_time", run_once)
    monkeypatch.setattr(_C, "keep_variant", lambda *args: kept.append(args))
    assert tune.tune(first, place) == tune.Outcome(10.0, 7.0 if winner else 10.0)
    assert [(text, variant) for text, _, variant in kept] == [(first.kernels[0], winner)]


def test_a_cpu_is_refused_before_the_model_is_read(capsys):
    assert _main(["tune", "nobody/nothing", "--device", "cpu"]) == 1
    assert "tune needs a GPU" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_a_later_process_compiles_nothing_that_was_tuned(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FLY_TORCH_CACHE", str(tmp_path))
    start = f"""
        import fly_torch, torch, transformers
        from fly_torch._tools.commands import tune
        sizes = dict(vocab_size=256, hidden_size=128, intermediate_size=256, head_dim=32)
        config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)
        model = transformers.LlamaForCausalLM(config).bfloat16().eval()
        fly_torch.quantize_(model, "int4").to("{device}")
    """
    run_python(f"""{start}
        from fly_torch._frontend import tuning
        tuning._VARIANTS = 2
        tune.tune_model(model, [1])
    """)
    entries = {each: each.stat().st_mtime_ns for each in tmp_path.glob("*.kernel")}
    run_python(f"""{start}
        tune._exercise(model, [1])
        assert fly_torch._C.launch_count()
    """)
    assert {each: each.stat().st_mtime_ns for each in tmp_path.glob("*.kernel")} == entries
