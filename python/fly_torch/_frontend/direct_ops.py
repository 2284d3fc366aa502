"""What the backend knows of `torch.ops.fly.*`, which `_ops` tells it. `import fly_torch` loads
this, so it must not import Dynamo or Inductor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Body:
    """`function(*settings, *tensors)`. The first `batched` tensors share any number of rows."""

    function: Callable[..., Sequence[Tensor]]
    settings: tuple[Any, ...]
    batched: int = 0


Run = Callable[[Body, Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class DirectOp:
    # Takes the op's arguments, and gives empty results.
    check: Callable[..., Any]
    # Takes a `Run`, those results and the arguments. All that it does but run bodies is a view.
    compute: Callable[..., list[Tensor]]
    # What an index out of range means to the caller.
    fault: str


DIRECT_OPS: dict[str, DirectOp] = {}


def direct_op_of(target: object) -> DirectOp | None:
    if isinstance(target, torch._ops.OpOverload) and target.namespace == "fly":
        return DIRECT_OPS.get(target.overloadpacket.__name__)
    return None
