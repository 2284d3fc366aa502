"""`torch.compile(backend="fly")` itself, with Inductor around our kernels."""

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch._tools.workloads import WORKLOADS
from support.targets import DEVICES, assert_same_bits, launches_during, needs_gpu, random_bits

STRICT = {"strict": True}


def compile_fly(function, **options):
    return torch.compile(function, backend="fly", **{"options": STRICT} | options)


def check_compiled(compiled, function, *args, launches=1):
    """Only a warm call is counted: tracing calls the ops too, on fake tensors."""
    compiled(*args)
    result, count = launches_during(lambda: compiled(*args))
    assert_same_bits(result, function(*args))
    assert count == launches


def unpack(packed, scale):
    return (torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(torch.int8) - 8) * scale


@pytest.mark.parametrize("device", DEVICES)
class TestOnDevice:
    @pytest.mark.parametrize("name", WORKLOADS)
    def test_workload(self, name, device):
        make, decode = WORKLOADS[name]
        check_compiled(compile_fly(decode), decode, *make(24, 512, device))

    def test_any_layout(self, device):
        compiled, scale = compile_fly(unpack, dynamic=False), torch.randn(1, device=device)
        bytes_ = random_bits(40, 80).to(device)
        flat = bytes_.flatten()
        for packed in (
            bytes_[::3, 1::2],
            bytes_.t(),
            flat[3:],
            flat[:1],
            bytes_[:0],
            bytes_[:, :37],
        ):
            check_compiled(compiled, unpack, packed, scale, launches=int(packed.numel() > 0))

    def test_one_graph_serves_every_alignment(self, device):
        compiled, scale = compile_fly(unpack), torch.randn(1, device=device)
        flat = random_bits(300).to(device)
        for offset in (0, 1, 2, 4, 8, 16):
            check_compiled(compiled, unpack, flat[offset : offset + 256], scale)

    def test_new_rows_compile_nothing(self, device, count_compiled):
        make, decode = WORKLOADS["mxfp4"]
        compiled = compile_fly(decode, dynamic=True)
        check_compiled(compiled, decode, *make(3, 352, device))
        with torch.compiler.set_stance("fail_on_recompile"):
            for rows in (2, 7, 130):
                check_compiled(compiled, decode, *make(rows, 352, device))
        assert count_compiled() == 1
        assert not torch._dynamo.config.specialize_float

    def test_changing_row_lengths_settle_on_one_kernel(self, device, count_compiled):
        make, decode = WORKLOADS["ternary"]
        compiled = compile_fly(decode, dynamic=True)
        for length in range(20, 400, 36):
            check_compiled(compiled, decode, *make(3, length, device))
        assert count_compiled() == 5

    def test_new_integers_compile_nothing(self, device, count_compiled):
        def function(a, number):
            return a + number, a.to(torch.uint8) > number, a * a.shape[0] // number

        compiled, a = compile_fly(function, dynamic=True), torch.arange(-300, 300, device=device)
        check_compiled(compiled, function, a, 5)
        with torch.compiler.set_stance("fail_on_recompile"):
            for number in (240, 2**31, 2**32 + 7, 2**62):
                check_compiled(compiled, function, a, number)
        assert count_compiled() == 1

    def test_signs_survive_a_graph_break(self, device):
        def function(a):
            high, low = a | 0x80, a.view(torch.int8) >> 1
            torch._dynamo.graph_break()
            return high >> 1, low >> 1, high.view(torch.int8).float()

        check_compiled(compile_fly(function), function, random_bits(99).to(device), launches=3)

    def test_signs_survive_control_flow(self, device):
        def function(a, count):
            a = torch.cond(count > 1, lambda a: (a | 0x80) >> 1, lambda a: a + 1, (a,))
            step = lambda count, a: (count - 1, (a * 3) // 2)  # noqa: E731
            return torch.while_loop(lambda count, a: count > 0, step, (count, a))[1].int()

        args = random_bits(99).to(device), torch.tensor(3, device=device)
        compiled = compile_fly(function, fullgraph=True)
        compiled(*args)
        result, launches = launches_during(lambda: compiled(*args))
        expected = (args[0] | 0x80) >> 1
        for _ in range(3):
            expected = (expected * 3) // 2
        assert_same_bits(result, expected.int())
        assert launches >= 8

    def test_updates_and_aliases(self, device):
        def function(a, b):
            before = a.clone()
            a ^= 0x81
            after = (b >> 1).int()
            return before, after, after[1:], a[2:]

        ours, theirs = random_bits(64).to(device), torch.empty(64, dtype=torch.uint8, device=device)
        theirs.copy_(ours)
        compiled = compile_fly(function)
        results, launches = launches_during(lambda: compiled(ours, ours))
        assert_same_bits((results, ours), (function(theirs, theirs), theirs))
        assert launches
        assert results[2].data_ptr() == results[1][1:].data_ptr()
        assert results[3].data_ptr() == ours[2:].data_ptr()

    def test_a_view_of_a_result_is_computed_before_the_update(self, device):
        def function(a):
            a ^= 7
            return (a + 1).view(torch.int32)

        ours = random_bits(64).to(device)
        theirs = ours.clone()
        assert_same_bits((compile_fly(function)(ours), ours), (function(theirs), theirs))

    def test_a_host_scalar_is_passed_by_value(self, device):
        args = random_bits(50).to(device), torch.tensor(0.3)
        check_compiled(compile_fly(unpack), unpack, *args)

    def test_inductor_runs_the_rest_and_gradients_flow(self, device):
        def layer(x, packed, scale):
            return F.linear(x, unpack(packed, scale)).tanh()

        packed = random_bits(8, 16).to(device)
        x, scale = torch.randn(3, 32, device=device), torch.rand(8, 1, device=device) / 50
        leaves = x.requires_grad_(), scale.requires_grad_()
        result, launches = launches_during(lambda: compile_fly(layer)(x, packed, scale))
        expected = layer(x, packed, scale)
        gradients = [torch.autograd.grad(each.sum(), leaves) for each in (result, expected)]
        torch.testing.assert_close(
            (result, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-4
        )
        assert launches

    def test_reduce_overhead(self, device):
        make, decode = WORKLOADS["int4"]
        compiled = torch.compile(decode, backend="fly", mode="reduce-overhead")
        parts = make(16, 256, device)
        assert launches_during(lambda: compiled(*parts))[1]
        for _ in range(4):
            parts = make(16, 256, device)
            result, launches = launches_during(lambda: compiled(*parts))  # noqa: B023
            assert_same_bits(result, decode(*parts))
        # A replayed graph calls no op.
        assert launches == (device == "cpu")

    def test_only_the_output_is_allocated(self, device):
        from decodes import allocated_bytes

        make, decode = WORKLOADS["nf4"]
        compiled, parts = compile_fly(decode), make(64, 512, device)
        assert allocated_bytes(lambda: decode(*parts)) > 3 * compiled(*parts).nbytes
        assert allocated_bytes(lambda: compiled(*parts)) == compiled(*parts).nbytes


@needs_gpu
def test_kernels_run_on_the_current_stream():
    compiled, scale = compile_fly(unpack), torch.ones(1, device="cuda")
    packed, later = torch.zeros(4096, dtype=torch.uint8, device="cuda"), random_bits(4096).cuda()
    compiled(packed, scale)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = compiled(packed.copy_(later), scale)
    torch.cuda.synchronize()
    assert_same_bits(result, unpack(later, scale))


def test_a_warm_call_enters_no_python():
    import sys

    from fly_torch._frontend.trace import run_natively, trace

    calls, entered = [], []
    trace(
        unpack,
        (random_bits(8), torch.ones(1)),
        lambda call: calls.append(call) or run_natively(call),
    )
    op, args = calls[0].pack()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    op._op(*args)
    sys.setprofile(None)
    assert entered == []


def running_total(a):
    return (a & 15).cumsum(0) >> 1


def test_what_we_cannot_lower_goes_to_inductor():
    a = random_bits(40)
    check_compiled(torch.compile(running_total, backend="fly"), running_total, a, launches=2)
    (fallback,) = fly_torch.explain(running_total, a).fallbacks
    assert fallback.op == "aten.cumsum.default"
    assert "no kernel" in fallback.reason


def test_strict_raises_at_the_users_line():
    line = running_total.__code__.co_firstlineno + 1
    with pytest.raises(Exception, match=rf'(?s)strict: aten.cumsum.*test_backend.py", line {line}'):
        compile_fly(running_total)(random_bits(40))


def test_float_work_is_left_alone():
    report = fly_torch.explain(lambda x: (x * 2 + 1).relu(), torch.randn(9))
    assert (len(report.kernels), len(report.fallbacks)) == (0, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"strcit": True}, "unknown option 'strcit'"), ({"strict": "no"}, "True or False")],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        compile_fly(unpack, options=options)(random_bits(4), torch.ones(1))


def test_a_whole_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)).eval()
    inputs = {"input_ids": torch.randint(99, (2, 7)), "use_cache": False}
    inputs["attention_mask"] = (torch.arange(7) < torch.tensor([[7], [5]])).long()
    with torch.no_grad():
        result, launches = launches_during(lambda: torch.compile(model, backend="fly")(**inputs))
        torch.testing.assert_close(result.logits, model(**inputs).logits)
    assert launches
