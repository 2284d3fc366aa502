"""AOTInductor packages that hold our kernels, compiled (csrc/ops/PackageOp.cpp)."""

import contextlib
import hashlib
import operator
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fly_torch import _C
from fly_torch._frontend import nodes
from fly_torch._frontend.backend import inductor_config, with_our_pass
from fly_torch._frontend.calls import Call, is_kernel_call, returns_list
from fly_torch._frontend.chips import target_of
from fly_torch._frontend.fakes import with_data
from fly_torch._frontend.launches import Arguments
from fly_torch._frontend.translate.expr import value_of

# As late as can be: by then the layouts are settled, and the constants folded.
HOOK = "post_grad_custom_post_pass"
_NEEDED = ("aot_inductor.package_constants_in_so", "use_joint_graph_passes", "use_post_grad_passes")

# By this name AOTInductor knows an executable for no weight, which `load_constants` would ask for.
_PREFIX = "_tensor_constant_fly_"

# What each executable was made from, by its digest. Tracing cannot read its bytes.
_descriptions: dict[str, str] = {}


def _allocate_outputs(digest: str, tensors: list[Any], numbers: list[Any]) -> list[torch.Tensor]:
    return Call(_descriptions[digest], tensors[:-1], numbers[:-1]).allocate_outputs()


torch.library.register_fake("fly::_launch_v1", _allocate_outputs)


@dataclass(frozen=True)
class _Job:
    """An executable to compile. Equal layers have equal jobs."""

    description: str
    arguments: Arguments
    device: torch.device
    source: str = field(compare=False)

    @staticmethod
    def of(node: Node) -> "_Job":
        values: Any = map_arg(node.args, value_of)
        call = Call.unpack(*values)
        arguments = Arguments.of(call.tensors, call.numbers[: call.symbol_count])
        device = nodes.tensors_of(node)[0].device
        return _Job(call.description, arguments, device, nodes.source_line(node))

    def compile(self, chip: str | None) -> bytes:
        chip = chip or target_of(self.device)
        try:
            return _C.build_executable(self.description, chip, self.arguments.examples())
        except RuntimeError as error:
            raise RuntimeError(f"cannot package a kernel: {error}\n  {self.source}") from None


def _constant_before(place: Node, name: str, stored: torch.Tensor) -> Node:
    setattr(place.graph.owning_module, name, stored)
    with place.graph.inserting_before(place):
        constant = place.graph.create_node("get_attr", name)
    fake_mode = nodes.tensors_of(place)[0].fake_mode  # type: ignore[attr-defined]
    constant.meta["val"] = fake_mode.from_tensor(stored, static_shapes=True)
    return constant


def _pass_executables_in(node: Node) -> None:
    """A body of a `cond` or a loop cannot have constants, so they become its last operands."""
    module = node.graph.owning_module
    named = [
        getattr(module, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr"
    ]
    bodies = [each for each in named if isinstance(each, GraphModule)]
    stored = {
        name: value
        for body in bodies
        for name, value in vars(body).items()
        if name.startswith(_PREFIX)
    }
    if not stored:
        return
    operands = [_constant_before(node, *each) for each in stored.items()]
    last: Any = node.args[-1]
    if isinstance(last, list | tuple):
        node.update_arg(len(node.args) - 1, type(last)([*last, *operands]))
    else:
        node.args = (*node.args, *operands)
    node.meta.pop("eager_input_vals", None)
    for body in bodies:
        # Another call of the same body has been here.
        if body.graph.find_nodes(op="placeholder", target=operands[0].target):
            continue
        start = next(each for each in body.graph.nodes if each.op != "placeholder")
        for operand in operands:
            with body.graph.inserting_before(start):
                body.graph.placeholder(str(operand.target)).meta["val"] = value_of(operand)
        added = {each.target: each for each in body.graph.find_nodes(op="placeholder")}
        for constant in body.graph.find_nodes(op="get_attr"):
            if constant.target in stored:
                constant.replace_all_uses_with(added[constant.target])
                body.graph.erase_node(constant)
        body.recompile()


def _launch_instead(node: Node, job: _Job, executable: bytes) -> None:
    operands: Any = node.args
    graph, call, outputs = node.graph, Call.unpack(*operands), nodes.tensors_of(node)
    digest = hashlib.sha256(executable).hexdigest()[:32]
    _descriptions[digest] = job.description
    stored = getattr(graph.owning_module, _PREFIX + digest, None)
    if stored is None:
        with with_data():
            stored = torch.frombuffer(bytearray(executable), dtype=torch.uint8)
    constant = _constant_before(node, _PREFIX + digest, stored)
    with graph.inserting_before(node):
        gpu = -1 if job.device.type == "cpu" else job.device.index
        arguments = (digest, [*call.tensors, constant], [*call.numbers, gpu])
        launch = graph.call_function(torch.ops.fly._launch_v1.default, arguments)
        launch.meta["val"] = outputs
        # Inductor then keeps the very strides that the kernels were compiled for.
        launch.meta["eager_input_vals"] = (map_arg(arguments, value_of), {})
        result = launch
        if not returns_list(node.target):
            result = graph.call_function(operator.getitem, (launch, 0))
            result.meta["val"] = outputs[0]
    node.replace_all_uses_with(result)
    graph.erase_node(node)


def compile_kernels(graph: Graph, chip: str | None = None) -> None:
    """By default for the chip that each kernel's tensors are on."""
    jobs = {}
    for node in graph.nodes:
        if is_kernel_call(node.target):
            jobs[node] = _Job.of(node)
        elif getattr(node.target, "namespace", None) == "fly":
            raise RuntimeError(
                f"cannot package {node.target}, which would compile as it runs\n"
                f"  {nodes.source_line(node)}"
            )
        elif isinstance(node.target, torch._ops.HigherOrderOperator):
            _pass_executables_in(node)
    distinct = list(dict.fromkeys(jobs.values()))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiled = pool.map(lambda job: job.compile(chip), distinct)
        executables = dict(zip(distinct, compiled, strict=True))
    for node, job in jobs.items():
        _launch_instead(node, job, executables[job])


@contextlib.contextmanager
def _checking_ops() -> Iterator[None]:
    """With torch 2.11 a package ignores that an op has failed, and runs on without its results."""
    method = "generate_fallback_kernel_with_runtime_lookup_aot"
    generate = getattr(CppWrapperCpu, method)

    def generate_checked(wrapper: CppWrapperCpu, *args: Any, **kwargs: Any) -> None:
        write = wrapper.writeline

        def write_checked(line: Any) -> None:
            bare = isinstance(line, str) and line.startswith("aoti_torch_proxy_executor_call")
            write(f"AOTI_TORCH_ERROR_CODE_CHECK({line.rstrip(';')});" if bare else line)

        with mock.patch.object(wrapper, "writeline", write_checked):
            generate(wrapper, *args, **kwargs)

    with mock.patch.object(CppWrapperCpu, method, generate_checked):
        yield


def compile_and_package(
    exported: ExportedProgram,
    *,
    package_path: Any = None,
    inductor_configs: dict[str, Any] | None = None,
) -> str:
    """`torch._inductor.aoti_compile_and_package`, with our kernels in the package. They are for the
    chip that the program's tensors are on, and for every size that it was exported for. Gives the
    package's path."""
    patches = with_our_pass(dict(inductor_configs or {}) | {"cpp_wrapper": True})
    for option in _NEEDED:
        if not patches.get(option, operator.attrgetter(option)(inductor_config)):
            raise ValueError(f"a package would not hold our kernels with {option!r} off")
    earlier = patches.get(HOOK, getattr(inductor_config, HOOK)) or []

    def last_pass(graph: Graph) -> None:
        for users_pass in earlier if isinstance(earlier, list | tuple) else [earlier]:
            users_pass(graph)
        compile_kernels(graph)

    # Torch takes a `Path`, and then fails on it once the package is written.
    if isinstance(package_path, os.PathLike):
        package_path = os.fspath(package_path)
    with _checking_ops():
        return torch._inductor.aoti_compile_and_package(
            exported, package_path=package_path, inductor_configs=patches | {HOOK: last_pass}
        )
