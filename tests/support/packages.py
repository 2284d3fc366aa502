"""What a package would run, without the minute that Inductor's C++ takes."""

import fly_torch
import pytest
import torch
from fly_torch._frontend import packages


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def packaged(function, args, dynamic, chip=None):
    """The graph, which must compute with nothing but executables. `dynamic` has the dynamic
    dimensions of each argument."""
    exported = torch.export.export(Function(function), (*args,), dynamic_shapes=((*dynamic,),))
    graphs = []

    def stop(graph):
        packages.compile_kernels(graph, chip)
        graph.set_codegen(torch.fx.graph.CodeGen())
        graphs.append(torch.fx.GraphModule(graph.owning_module, graph))
        raise InterruptedError("enough")

    with pytest.raises(Exception) as caught:
        fly_torch.compile_and_package(exported, inductor_configs={packages.HOOK: stop})
    if not graphs:
        raise caught.value
    computing = {node.target for node in graphs[0].graph.nodes if packages.nodes.computes(node)}
    assert computing == {torch.ops.fly._launch_v1.default}
    return graphs[0]
