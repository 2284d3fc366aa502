"""`torch.ops.fly.*` as ops: values, gradients, tracing, warm calls and errors."""

import concurrent.futures
import sys

import fly_torch
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.formats import numpy_codes, oracle, random_parts
from support.kernels import run_python
from support.products import assert_within_bound
from support.targets import DEVICES, assert_same_bits, needs_gpu, place, random_bits, run

ops = torch.ops.fly


def experts(format="mxfp4", count=5, n=64, k=128):
    """Their parts, and their weights."""
    each = [random_parts(format, n, k, tame=True) for _ in range(count)]
    weights = torch.stack([oracle(format, parts, (n, k)) for parts in each])
    return [torch.stack(same) for same in zip(*each, strict=True)], weights.double()


def examples(device="cpu"):
    parts, x = random_parts("mxfp4", 64, 128, tame=True), torch.randn(2, 3, 128)
    ids = torch.randint(5, (2, 3, 2))
    calls = {
        "unpack": (random_bits(3, 9), 3, True, False, 20),
        "pack": (random_bits(3, 20) & 7, 3),
        "dequantize": (parts, "mxfp4", torch.bfloat16),
        "quantize": (torch.randn(8, 64), "nf4"),
        "linear": (x, parts, "mxfp4", torch.randn(64)),
        "moe_linear": (x, experts()[0], "mxfp4", ids, torch.randn(5, 64)),
    }
    return place(calls, device)


OPS = ["unpack", "pack", "dequantize", "quantize", "linear", "moe_linear"]


@pytest.mark.parametrize("msb_first", [False, True])
@pytest.mark.parametrize("bits", range(1, 9))
def test_unpack_and_pack(bits, msb_first):
    packed, signed = random_bits(2, 3, 43), bits % 2 == msb_first
    codes = numpy_codes(packed, bits, "big" if msb_first else "little")
    if signed:
        codes -= (codes >> bits - 1) << bits
    values = ops.unpack(packed, bits, signed, msb_first)
    assert values.dtype == (torch.int8 if signed else torch.uint8)
    assert np.array_equal(values, codes)
    again = ops.pack(values, bits, signed, msb_first)
    assert again.shape[-1] == -(-codes.shape[-1] * bits // 8)
    assert torch.equal(again[..., :-1], packed[..., : again.shape[-1] - 1])
    assert torch.equal(ops.unpack(again, bits, signed, msb_first, values.shape[-1]), values)


def test_unpack_takes_words_views_and_nothing():
    words = random_bits(6, 5, dtype=torch.int32).t()[::2]
    assert np.array_equal(ops.unpack(words, 3), numpy_codes(words, 3))
    assert ops.unpack(
        torch.tensor([0x12345678], dtype=torch.uint32), 4, msb_first=True
    ).tolist() == [*range(1, 9)]
    assert ops.unpack(random_bits(0, 4), 2).shape == (0, 16)
    assert ops.unpack(random_bits(3, 4), 2, count=0).shape == (3, 0)
    assert ops.pack(torch.zeros(3, 0, dtype=torch.bool), 1).shape == (3, 0)
    assert ops.pack(torch.tensor([True, False, True]), 1).tolist() == [5]
    whole = random_bits(7)
    assert ops.unpack(whole, 8).data_ptr() != whole.data_ptr()


@pytest.mark.parametrize(("value", "signed"), [(16, False), (-9, False), (8, True)])
def test_pack_loses_no_bits(value, signed):
    with pytest.raises(IndexError, match="does not fit"):
        ops.pack(torch.tensor([1, value]), 4, signed)


@pytest.mark.parametrize("device", DEVICES)
class TestOnDevice:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
    def test_linear_takes_any_activations(self, dtype, device):
        parts = random_parts("mxfp4", 300, 192, tame=True)
        weight, bias = oracle("mxfp4", parts, None).double(), torch.randn(300).to(dtype)
        big = torch.randn(40, 9, 384).to(dtype)[..., 3:195]
        gapped = big[:2, 1:4], big[:2, None, 1:4], big[:3, :2].transpose(0, 1)
        for x in (big[0, 0], big[0, :1], *gapped, big):
            actual = ops.linear(*place((x, parts, "mxfp4", bias), device))
            assert actual.dtype == dtype and actual.is_contiguous()
            assert_within_bound(actual, F.linear(x.double(), weight, bias.double()))
        assert ops.linear(*place((big[:0], parts, "mxfp4"), device)).shape == (0, 9, 300)

    @pytest.mark.parametrize("format", ["mxfp4", "gguf_q4_0", "gptq_int4"])
    def test_moe_linear(self, format, device):
        (parts, weights), bias = experts(format), torch.randn(5, 64).bfloat16()
        for rows, chosen in [((6,), (6,)), ((3,), (3, 2)), ((2, 3), (2, 3)), ((), (4,))]:
            x, ids = torch.randn(*rows, 128).bfloat16(), torch.randint(5, chosen)
            spread = x if rows == chosen else x[..., None, :]
            exact = (weights[ids] @ spread.double()[..., None])[..., 0] + bias[ids]
            actual = ops.moe_linear(*place((x, parts, format, ids, bias), device))
            assert_within_bound(actual, exact)

    @pytest.mark.parametrize("tiles", [(), (3,), (2, 2)])
    def test_rows_may_share_an_expert(self, tiles, device):
        (parts, weights), ids = experts(), torch.randint(5, tiles)
        ours = [torch.randn(*tiles, 19, 128, device=device), torch.randn(5, 64, device=device)]
        x, bias = exact = [each.cpu().double() for each in ours]
        for each in ours + exact:
            each.requires_grad_()
        actual = ops.moe_linear(ours[0], place(parts, device), "mxfp4", ids.to(device), ours[1])
        expected = x @ weights[ids].mT + bias[ids][..., None, :]
        assert_within_bound(actual, expected)
        (actual.square().sum().cpu() + expected.square().sum()).backward()
        for got, wanted in zip(ours, exact, strict=True):
            assert_within_bound(got.grad, wanted.grad)

    @pytest.mark.parametrize("op", ["linear", "moe_linear"])
    def test_gradients(self, op, device):
        parts, weights = experts()
        x, ids = torch.randn(7, 128), torch.randint(5, (7, 2))
        bias = torch.randn(5, 64) if op == "moe_linear" else torch.randn(64)
        leaves = [each.to(device).requires_grad_() for each in (x, bias)]
        x, bias = (each.detach().double().requires_grad_() for each in (x, bias))
        if op == "linear":
            ours = ops.linear(leaves[0], [part[0].to(device) for part in parts], "mxfp4", leaves[1])
            exact = F.linear(x, weights[0], bias)
        else:
            ours = ops.moe_linear(
                leaves[0], place(parts, device), "mxfp4", ids.to(device), leaves[1]
            )
            exact = (weights[ids] @ x[:, None, :, None])[..., 0] + bias[ids]
        assert {each.dtype for each in ours.grad_fn.saved_tensors if each is not None} <= {
            torch.uint8,
            torch.int64,
        }
        for result in (ours, exact):
            result.square().sum().backward()
        assert_within_bound(leaves[0].grad, x.grad)
        assert_within_bound(leaves[1].grad, bias.grad)

    @pytest.mark.parametrize("op", OPS)
    def test_opcheck(self, op, device):
        args = [
            each.requires_grad_()
            if "linear" in op and isinstance(each, torch.Tensor) and each.is_floating_point()
            else each
            for each in examples(device)[op]
        ]
        results = torch.library.opcheck(getattr(ops, op).default, tuple(args))
        assert set(results.values()) == {"SUCCESS"}

    @pytest.mark.parametrize(
        "options", [{"backend": "inductor"}, {"backend": "fly", "options": {"strict": True}}]
    )
    def test_compiled_graphs_call_them(self, options, device):
        def every_op(calls):
            return [getattr(ops, op)(*args) for op, args in calls.items()]

        calls = examples(device)
        assert_same_bits(torch.compile(every_op, fullgraph=True, **options)(calls), every_op(calls))

    @pytest.mark.parametrize("op", OPS)
    def test_a_warm_call_enters_no_python(self, op, device):
        args, call, entered = examples(device)[op], getattr(ops, op).default._op, []
        with torch.inference_mode():
            call(*args)
            sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame))
            call(*args)
            sys.setprofile(None)
        assert not entered


def test_experts_are_read_in_place():
    parts, x, ids = experts()[0], torch.randn(3, 128), torch.tensor([4, 0, 1])
    call = lambda x, ids, *parts: ops.moe_linear(x, parts, "mxfp4", ids)  # noqa: E731
    assert_within_bound(run(call, x, ids, *parts, target="gfx942"), call(x, ids, *parts).double())
    tiles = torch.randn(3, 16, 128).bfloat16()
    for target in ("gfx942", "sm_90"):
        actual = run(call, tiles, ids, *parts, target=target)
        assert_within_bound(actual, call(tiles.float(), ids, *parts).double())
    with pytest.raises(IndexError, match="expert id"):
        call(x, ids + 1, *parts)


def test_a_new_batch_is_not_traced_again(monkeypatch):
    parts = random_parts("int8", 24, 64, tame=True)
    ops.linear(torch.randn(3, 64), parts, "int8")
    monkeypatch.setattr("fly_torch._frontend.bodies.make_fx", None)
    assert ops.linear(torch.randn(2, 9, 64), [part.clone() for part in parts], "int8").shape == (
        2,
        9,
        24,
    )


def test_threads_may_make_the_first_call_together():
    packed = random_bits(5, 35)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(lambda count: ops.unpack(packed, 7, count=count // 2 + 30), range(8))
        )
    assert all(np.array_equal(each, numpy_codes(packed, 7)[:, : each.shape[1]]) for each in results)


def test_an_exported_program_runs_in_a_new_process(tmp_path):
    class EveryOp(torch.nn.Module):
        def forward(self, x, parts, all_parts, ids):
            codes = ops.pack(ops.unpack(parts[0], 4), 4)
            weight = ops.dequantize([codes, parts[1]], "mxfp4", torch.float32)
            product = ops.linear(x, ops.quantize(weight, "nf4"), "nf4", shape=[64, 128])
            return product + ops.moe_linear(x, all_parts, "mxfp4", ids)

    def arguments(rows):
        parts = random_parts("mxfp4", 64, 128, tame=True)
        return torch.randn(rows, 128), parts, experts()[0], torch.randint(5, (rows,))

    rows = {0: torch.export.Dim("rows")}
    shapes = rows, [None] * 2, [None] * 2, rows
    torch.export.save(
        torch.export.export(EveryOp(), arguments(3), dynamic_shapes=shapes), tmp_path / "a.pt2"
    )
    other = arguments(11)
    torch.save((other, EveryOp()(*other)), tmp_path / "case.pt")
    run_python(f"""
        import fly_torch, torch
        arguments, expected = torch.load("{tmp_path}/case.pt")
        assert torch.equal(torch.export.load("{tmp_path}/a.pt2").module()(*arguments), expected)
    """)


@needs_gpu
@pytest.mark.parametrize("op", OPS)
def test_a_cuda_graph_captures_them(op):
    args, graph = examples("cuda")[op], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = getattr(ops, op)(*args)
    first = args[0][0] if op == "dequantize" else args[0]
    first.copy_(first.flip(0))
    graph.replay()
    assert_same_bits(captured, getattr(ops, op)(*args))


@needs_gpu
def test_only_a_scalar_may_stay_on_the_cpu():
    parts = random_parts("nvfp4", 8, 64)
    actual = ops.dequantize([*place(parts[:2], "cuda"), parts[2]], "nvfp4", torch.float32)
    assert_same_bits(actual, oracle("nvfp4", parts, None))
    with pytest.raises(RuntimeError, match="expected part 0 on cuda:0, but got cpu"):
        ops.linear(torch.randn(1, 64, device="cuda"), parts, "nvfp4")


def _linear(format="mxfp4", edit=lambda parts: parts, k=128, dtype=torch.float32, **options):
    parts = edit(random_parts(format, 32, 128))
    return lambda: ops.linear(torch.ones(2, k, dtype=dtype), parts, format, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.quantize(torch.ones(2, 32), "mxfp5"), "formats mxfp4, .* but got 'mxfp5'"),
        (lambda: ops.quantize(torch.ones(2, 32), "awq"), "can be quantised to .* but got 'awq'"),
        (lambda: ops.quantize(torch.ones(2, 48), "mxfp4"), "multiple of 32 values, but got 48"),
        (lambda: ops.quantize(random_bits(2, 32), "int8"), r"float32, but got uint8\[2, 32\]"),
        (lambda: ops.unpack(random_bits(4), 9), "1 to 8 bits, but got 9"),
        (lambda: ops.unpack(random_bits(4), 4, count=9), "count of 0 to 8, but got 9"),
        (lambda: ops.unpack(torch.ones(4), 4), r"uint8 or .* but got float32\[4\]"),
        (lambda: ops.unpack(torch.ones(4, dtype=torch.cfloat), 4), "a real float, but got"),
        (lambda: ops.dequantize([], "int4", torch.float32), "some parts"),
        (
            lambda: ops.dequantize([random_bits(2, 19)], "gguf_q4_0", torch.half),
            "18 bytes, but got 19",
        ),
        (
            lambda: ops.dequantize([random_bits(2, 18)], "gguf_q4_0", torch.int8),
            "but got torch.int8",
        ),
        (_linear(edit=lambda parts: parts[:1]), r"parts \[blocks, scales\], but got 1"),
        (
            _linear(edit=lambda parts: [parts[0].char(), parts[1]]),
            "blocks to be uint8.* but got int8",
        ),
        (
            _linear(edit=lambda parts: [parts[0], parts[1][:1]]),
            r"shape \[32, 4\], but got uint8\[1, 4\]",
        ),
        (_linear(edit=lambda parts: [part.to("meta") for part in parts]), "on cpu, but got meta"),
        (_linear(k=64), r"128 columns.* but got float32\[2, 64\]"),
        (_linear(dtype=torch.float64), "but got float64"),
        (_linear(bias=torch.ones(1)), r"bias to be float32 of shape \[32\], but got float32\[1\]"),
        (_linear(shape=[16, 256]), r"shape \[16, 256\], but got float32\[32, 128\]"),
        (_linear("nf4"), "expected `shape`"),
        (_linear("nf4", shape=[33, 128]), r"shape \[2112\], but got uint8\[2048\]"),
        (
            lambda: ops.moe_linear(torch.ones(3, 128), experts()[0], "mxfp4", torch.ones(2).long()),
            r"expert_ids of shape \[3\].* but got int64\[2\]",
        ),
    ],
)
def test_an_error_says_what_was_expected_and_what_came(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_parts_have_no_gradient():
    packed, scales = ops.quantize(torch.randn(8, 32, requires_grad=True), "int8")
    assert not scales.requires_grad
    with pytest.raises(RuntimeError, match="no gradient"):
        ops.linear(torch.ones(32), [packed, scales.requires_grad_()], "int8").sum().backward()


def test_unpack_fuses_into_a_users_decode():
    def decode(packed, scale):
        return ops.unpack(packed, 5, signed=True) * scale

    fly_torch.register_format("five", decode)
    parts, x = [random_bits(64, 80), torch.rand(64, 1)], torch.randn(4, 128)
    exact = x.double() @ decode(*parts).double().t()
    assert_within_bound(run(lambda x, *parts: x @ decode(*parts).t(), x, *parts), exact)
    counted = run(lambda codes, n: ops.unpack(codes, 3, count=n), parts[0], 50, dynamic=True)
    assert torch.equal(counted, ops.unpack(parts[0], 3)[:, :50])
    assert_within_bound(run(lambda x, *parts: ops.linear(x, parts, "five"), x, *parts), exact)


def test_a_forked_child_plans_too():
    run_python("""
        import os, fly_torch, torch
        packed = torch.tensor([0x21], dtype=torch.uint8)
        assert torch.ops.fly.unpack(packed, 4).tolist() == [1, 2]
        if not (child := os.fork()):
            os._exit(torch.ops.fly.unpack(packed, 2).tolist() != [1, 0, 2, 0])
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_format_may_read_a_small_table_from_around_it():
    small, large, codes = torch.randn(256), torch.randn(5000), random_bits(4, 16)
    fly_torch.register_format("small_table", lambda codes: small[codes.long()] + torch.arange(16))
    fly_torch.register_format("large_table", lambda codes: large[codes.long() * 9])
    actual = ops.dequantize([codes], "small_table", torch.float32)
    assert torch.equal(actual, small[codes.long()] + torch.arange(16))
    with pytest.raises(RuntimeError, match="must be one of the parts"):
        ops.dequantize([codes], "large_table", torch.float32)


def test_a_users_format():
    def decode(packed, book, shape):
        codes = torch.empty(shape, dtype=torch.int64, device=packed.device)
        codes[:, 0::2], codes[:, 1::2] = (
            packed.view(shape[0], -1) % 11,
            packed.view(shape[0], -1) // 11 % 11,
        )
        return book[codes]

    fly_torch.register_format("base_11", decode)
    fly_torch.register_format("log_gamma", lambda codes: codes.float().lgamma())
    parts, x = [random_bits(64 * 64), torch.randn(11)], torch.randn(4, 128)
    actual = run(lambda x, *parts: ops.linear(x, parts, "base_11", shape=(64, 128)), x, *parts)
    assert_within_bound(actual, x.double() @ decode(*parts, (64, 128)).double().t())
    with pytest.raises(RuntimeError, match=r"cannot take aten\.lgamma"):
        ops.dequantize([random_bits(4, 4)], "log_gamma", torch.float32)
    with pytest.raises(ValueError, match="already exists"):
        fly_torch.register_format("mxfp4", decode)
    with pytest.raises(ValueError, match="later releases"):
        fly_torch.register_format("fly.base_11", decode)
