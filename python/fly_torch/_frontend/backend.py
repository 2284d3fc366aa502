"""The `torch.compile` backend: Inductor, with our kernels in place of the integer regions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.callback import callback_handler
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule
from torch.utils._pytree import tree_leaves

from fly_torch import _formats, _native
from fly_torch._frontend.attention import group_queries
from fly_torch._frontend.chips import has_unknown_chip
from fly_torch._frontend.records import build_identity
from fly_torch._frontend.rewrite import Fallback, rewrite_graph
from fly_torch._frontend.updates import mark_writable


class _RegionPass(CustomGraphPass):
    """Runs before Inductor's own passes, some of which change results."""

    def __init__(
        self,
        strict: bool,
        stands_aside: bool,
        tunes: bool,
        updates: bool,
        earlier: Any,
        record: Callable[[list[Fallback]], None],
    ) -> None:
        self._strict = strict
        self._stands_aside = stands_aside and not strict
        self._tunes = tunes
        self._updates = updates
        self._earlier = earlier if isinstance(earlier, list | tuple) else [earlier] * bool(earlier)
        # A function is the one thing that survives Inductor's copying of its configuration.
        self._record = lambda fallbacks: record(fallbacks)

    def __call__(self, graph: Graph) -> None:
        for users_pass in self._earlier:
            users_pass(graph)
        if self._updates:
            mark_writable(graph)
        self._record(
            rewrite_graph(graph, self._strict, self._tunes, stands_aside=self._stands_aside)
        )

    def uuid(self) -> Any:
        earlier = [each.uuid() if hasattr(each, "uuid") else None for each in self._earlier]
        # A cached graph would not be logged.
        if None in earlier or _native.logging_enabled():
            return None
        settings = self._strict, self._stands_aside, self._tunes, self._updates
        return repr((build_identity(), settings, earlier))


def _keep_negative_zeros(module: GraphModule, example_inputs: Sequence[Any]) -> None:
    """Under `dynamic=True` Python floats arrive as tensors. Where PyTorch then has to fix one, it
    does so through SymPy, which has no -0.0. So a frame that reads a -0.0 is traced again, with its
    floats as constants."""
    placeholders = module.graph.find_nodes(op="placeholder")
    with unset_fake_temporarily():
        floats = [
            example.item()
            for placeholder, example in zip(placeholders, example_inputs, strict=False)
            if getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)
        ]
    if torch._dynamo.config.specialize_float or "-0.0" not in map(str, floats):
        return

    def restore(*_: object) -> None:
        torch._dynamo.config.specialize_float = False
        callback_handler.end_callbacks = [
            each for each in callback_handler.end_callbacks if each is not restore
        ]

    torch._dynamo.config.specialize_float = True
    callback_handler.register_end_callback(restore)
    # The new trace takes another path, which Dynamo would hold against the old one.
    InstructionTranslator.current_tx().speculation_log.clear()
    raise TensorifyScalarRestartAnalysis


def _without_subclasses(compiled: Any, example_inputs: Sequence[Any]) -> Any:
    """Dynamo has traced a subclass's `__torch_function__`. Our ops must not meet it again."""
    positions = [
        position
        for position, each in enumerate(example_inputs)
        if isinstance(each, torch.Tensor)
        and type(each).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and type(each) not in (torch.Tensor, torch.nn.Parameter)
    ]

    def call(*args: Any) -> Any:
        plain = list(args)
        with torch._C.DisableTorchFunctionSubclass():
            for position in positions:
                plain[position] = plain[position].as_subclass(torch.Tensor)
        return compiled(*plain)

    return call if positions else compiled


def _devices_of(module: GraphModule) -> set[torch.device]:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return {each.device for each in values if isinstance(each, torch.Tensor)}


def _has_cpp_wrapper(patches: dict[str, Any]) -> bool:
    return bool(patches.get("cpp_wrapper", inductor_config.cpp_wrapper))


def with_our_pass(
    patches: dict[str, Any],
    strict: bool = False,
    record: Callable[[list[Fallback]], None] = lambda _: None,
    stands_aside: bool = True,
) -> dict[str, Any]:
    """Adds to some changes of Inductor's configuration."""
    earlier = patches.get("joint_custom_pre_pass", inductor_config.joint_custom_pre_pass)
    tunes = bool(patches.get("max_autotune", inductor_config.max_autotune))
    # Code in C++, a package's too, calls only kernels that make new tensors.
    updates = not _has_cpp_wrapper(patches)
    ours = _RegionPass(strict, stands_aside, tunes, updates, earlier, record)
    return patches | {"joint_custom_pre_pass": ours}


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    patches: dict[str, Any],
    *,
    strict: bool = False,
    stands_aside: bool = True,
    record: Callable[[list[Fallback]], None] = lambda _: None,
    chip: str | None = None,
    **compile_options: Any,
) -> Any:
    _keep_negative_zeros(module, example_inputs)
    if not any(has_unknown_chip(each, raises=strict) for each in _devices_of(module)):
        group_queries(module, not _has_cpp_wrapper(patches), chip)
        patches = with_our_pass(patches, strict, record, stands_aside)
    # AOTAutograd's cache is asked before our pass, and knows a user's format by its name alone.
    # Inductor's is asked after, when the graph holds the format's decode.
    uncached = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    with torch._functorch.config.patch(uncached if _formats.any_registered() else {}):
        compiled = compile_fx(module, example_inputs, config_patches=patches, **compile_options)
    return _without_subclasses(compiled, example_inputs)


class _Backend:
    __name__ = "fly"

    def __init__(self) -> None:
        self._used_cuda_graphs = False

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        options = {key.replace("-", "_"): value for key, value in (options or {}).items()}
        strict = options.pop("strict", False)
        if not isinstance(strict, bool):
            raise TypeError(f"the option 'strict' must be True or False, not {strict!r}")
        for key in options.keys() - inductor_config._config.keys():  # type: ignore[attr-defined]
            raise ValueError(f"unknown option {key!r}: expected 'strict' or one of Inductor's")
        patches = dict(torch._inductor.list_mode_options(mode or "default"))
        # It would take a product of one row apart, before our pass sees it.
        patches.pop("coordinate_descent_tuning", None)
        patches |= options
        self._used_cuda_graphs |= patches.get(
            "triton.cudagraphs", inductor_config.triton.cudagraphs
        )
        return compile_graph(module, example_inputs, patches, strict=strict)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if self._used_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()
            self._used_cuda_graphs = False


backend = _Backend()
