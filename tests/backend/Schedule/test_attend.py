"""Our kernel for attention of a few queries, against float64."""

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch import _C
from fly_torch._frontend.trace import run_natively, trace
from fly_torch._tools.workloads import WORKLOADS
from support.products import assert_within_bound
from support.targets import GPU, HIP, gpu_launches_during, needs_gpu, run

pytestmark = pytest.mark.sampled
TARGETS = ["cpu", "sm_90", "gfx942", "gfx1201", GPU, HIP]


def attend(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def operands(batch, heads, groups, keys, depth, columns=None, tokens=1, dtype=torch.bfloat16):
    # Large queries make the weights uneven, so that no key gets by with another's.
    q = torch.randn(batch, heads, tokens, depth) * 2
    k, v = (torch.randn(batch, groups, keys, each) for each in (depth, columns or depth))
    return [each.to(dtype) for each in (q, k, v)]


def assert_right(actual, *args):
    exact = attend(*(each.double() if each.is_floating_point() else each for each in args))
    assert_within_bound(actual, exact)


@pytest.mark.parametrize("target", [*TARGETS, "gfx950", "gfx90a"])
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((1, 8, 2, 300, 128), torch.bfloat16),
        ((2, 3, 3, 65, 64, 96, 5), torch.float16),
        ((1, 14, 1, 77, 96, 32), torch.bfloat16),
        ((1, 2, 1, 64, 256), torch.float16),
    ],
    ids=str,
)
def test_heads_of_any_shape(sizes, dtype, target):
    args = operands(*sizes, dtype=dtype)
    assert_right(run(attend, *args, target=target), *args)


@pytest.mark.parametrize("keys", [70, 2100])
def test_a_cpu_attends_in_float32_too(keys):
    args = operands(2, 6, 2, keys, 64, 96, dtype=torch.float32)
    assert_right(run(attend, *args, kernels=None), *args)
    assert not _C.attends("sm_90", "float32", 3, 64, 96)


@pytest.mark.parametrize("target", ["sm_75", "gfx908"])
def test_the_older_matrix_instructions(target):
    args = operands(1, 4, 2, 90, 64, dtype=torch.float16 if target == "sm_75" else torch.bfloat16)
    assert_right(run(attend, *args, target=target), *args)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("keys", [100, 2100])
@pytest.mark.parametrize("is_additive", [False, True])
def test_a_masked_key_does_not_count_and_a_masked_row_is_zero(keys, is_additive, target):
    q, k, v = operands(3, 2, 1, keys, 32)
    mask = torch.rand(3, 1, 1, keys) < 0.5
    mask[1], mask[2, ..., : keys - 3] = False, False
    mask[2, ..., -1] = True
    v[~mask[:, :, 0]] = 1e30
    if is_additive:
        mask = (torch.randn(mask.shape) + mask.log()).bfloat16()
    result = run(attend, q, k, v, mask, target=target)
    assert not result[1].any()
    assert_right(result, q, k, v, mask)


@pytest.mark.parametrize("target", TARGETS)
def test_scores_far_from_zero_and_a_nan(target):
    q, k, v = operands(3, 1, 1, 70, 32)
    mask = torch.tensor([-3e3, 3e3, 0]).view(3, 1, 1, 1).bfloat16()
    k[2, 0, 9, 0] = torch.nan
    result = run(attend, q, k, v, mask, target=target)
    assert result[2].isnan().all()
    assert_right(result[:2], q[:2], k[:2], v[:2])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("workload", ["int4", "mxfp4", "nf4"])
def test_a_packed_cache_is_read_as_it_is_stored(workload, target):
    make, decode = WORKLOADS[workload]

    def cached(parts):
        return decode(*parts).bfloat16().view(1, 2, -1, 128)

    def function(q, k, v):
        return attend(q, cached(k), cached(v))

    k, v = make(2 * 72, 128, "cpu"), make(2 * 72, 128, "cpu")
    q = (torch.randn(1, 8, 1, 128) / cached(k).float().std()).bfloat16()
    assert_right(run(function, q, k, v, target=target), q, cached(k), cached(v))


def test_a_machine_with_no_schedule_for_it_stores_the_scores():
    args = *operands(2, 4, 2, 70, 32, 48), torch.rand(2, 1, 1, 70) < 0.5
    args[-1][1] = False
    before = _C.launch_count()
    result, fallbacks = trace(attend, args, run_natively, chip="sm_90")
    assert not fallbacks and _C.launch_count() == before + 3
    assert_right(result, *args)


@pytest.mark.parametrize(("batch", "keys", "kernels"), [(1, 2048, 1), (1, 2049, 2), (80, 2049, 1)])
def test_many_keys_of_few_groups_are_divided_among_blocks(batch, keys, kernels):
    report = fly_torch.explain(attend, *operands(batch, 2, 1, keys, 32), target="sm_90")
    assert not report.fallbacks and len(report.kernels) == kernels
    assert "mma.sync" in report.kernels[0].asm


@pytest.mark.parametrize(
    ("args", "target"),
    [
        (operands(1, 2, 1, 64, 32), "gfx1100"),
        (operands(1, 2, 1, 64, 32, 48), "cpu"),
        (operands(1, 2, 1, 63, 32), "sm_90"),
        (operands(1, 2, 1, 64, 40), "sm_90"),
        (operands(1, 17, 1, 64, 32), "sm_90"),
        (operands(1, 2, 1, 64, 32, dtype=torch.float32), "sm_90"),
        ([each.requires_grad_() for each in operands(1, 2, 1, 64, 32)], "sm_90"),
    ],
)
def test_what_the_kernel_does_not_suit_is_torchs(args, target):
    assert not fly_torch.explain(attend, *args, target=target).kernels


@needs_gpu
def test_a_growing_cache_compiles_nothing(count_compiled):
    compiled = torch.compile(attend, backend="fly", dynamic=True)
    q, *buffers = (each.cuda() for each in operands(1, 8, 2, 5000, 128))
    for keys, launches in ((100, 1), (129, 1), (2048, 1), (2049, 2), (4999, 2)):
        args = q, *(each[:, :, :keys].clone() for each in buffers)
        compiled(*args)
        result, count = gpu_launches_during(lambda args=args: compiled(*args))
        assert_right(result, *args)
        assert (count, count_compiled()) == (launches, 3)
