"""What lets Python that the dispatcher calls behave like a built-in op's C++, under Dynamo and
`torch.func`. `import fly_torch` loads this, so it must not import Dynamo or Inductor."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._functorch.utils import enable_single_level_autograd_function
from torch._guards import TracingContext
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction

Function = TypeVar("Function", bound=Callable[..., Any])

is_transformed = torch._C._are_functorch_transforms_active


def is_dynamo_at_work() -> bool:
    """For code that Dynamo calls, and does not trace. An export does not count."""
    return TracingContext.try_get() is not None and not torch.compiler.is_exporting()


def never_traced(function: Function) -> Function:
    """Dynamo would take it for a user's frame. Unlike `torch.compiler.disable`, this costs a call
    nothing."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def below_autograd(op: Any, keys: Any, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


class Derivative(_SingleLevelFunction):
    """The derivative of an op, for its kernel at the Autograd key. `torch.func` calls that kernel
    once for each of its levels, whereas an `autograd.Function` would try to serve them all."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @classmethod
    def record(cls, compute: Callable[[], Any], *args: Any) -> Any:
        """Calls `forward(ctx, compute, *args)`, which is to return `compute()`."""
        if not is_transformed():
            return cls.apply(compute, *args)  # type: ignore[attr-defined]
        backward, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def for_outer_levels() -> Any:
            with torch.set_grad_enabled(backward), _set_fwd_grad_enabled(forward):
                return compute()

        with enable_single_level_autograd_function():
            return cls.apply(for_outer_levels, *args)  # type: ignore[attr-defined]
