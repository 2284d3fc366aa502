"""A product reads its first weights before the launch ahead has ended, unless they may change."""

import re

import fly_torch
import pytest
import torch
import torch.nn.functional as F
from fly_torch._tools.workloads import WORKLOADS
from support.simulator import SimulatedFaultError, simulate
from support.targets import needs_gpu

make, decode = WORKLOADS["int4"]


def linear(x, *parts):
    return F.linear(x, decode(*parts).bfloat16())


def test_only_settled_weights_are_read_before_the_wait():
    x, parts = torch.randn(1, 2048).bfloat16(), make(64, 2048, "cpu")
    (kernel,) = fly_torch.explain(linear, x, *parts, target="sm_90").kernels
    steps = " ".join(re.findall(r"(?<=griddepcontrol\.)\w+|ld\.global", kernel.asm))
    assert re.match(r"wait( ld\.global)+ wait launch_dependents ld\.global", steps)

    def simulated(contested, edit=lambda ir: ir):
        out = torch.zeros(1, 64).bfloat16()
        simulate(kernel.mlir, "sm_90", [x, *parts], [out], [], edit, [x, out, *contested])
        return out

    def without_first_wait(ir):
        return re.sub(r"(?m)^ .*call void .*griddepcontrol.wait.*\n", "", ir, count=1)

    expected = simulated([], without_first_wait)
    torch.testing.assert_close(expected, linear(x, *parts), rtol=2**-6, atol=2**-6)
    for part in parts:
        assert torch.equal(simulated([part]), expected)
        with pytest.raises(SimulatedFaultError, match="touches a tensor before"):
            simulated([part], without_first_wait)


@needs_gpu
@pytest.mark.parametrize("between", ["nothing", "ours", "torch's"])
def test_a_graph_reads_the_weights_that_it_has_just_written(between):
    ops = torch.ops.fly
    x, dense = (torch.randn(rows, 4096, device="cuda").bfloat16() for rows in (1, 4096))
    other = ops.quantize(dense, "int4")
    written = ops.quantize(dense, "int4")
    flipped = torch.compile(lambda codes: codes ^ 0xFF, backend="fly", options={"strict": True})

    def work():
        results, codes = [], written[0]
        for _ in range(8):
            codes = flipped(codes)
            if between == "ours":
                ops.linear(x, other, "int4")
            elif between == "torch's":
                x.mul_(1)
            results.append(ops.linear(x, [codes, *written[1:]], "int4"))
        return torch.cat(results)

    expected, graph = work(), torch.cuda.CUDAGraph()
    assert not torch.equal(expected[0], expected[1])
    with torch.cuda.graph(graph):
        actual = work()
    for _ in range(200):
        graph.replay()
        assert torch.equal(actual, expected)
