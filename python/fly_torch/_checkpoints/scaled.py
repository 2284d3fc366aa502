"""A module whose output is divided by stored scales, as AWQ leaves some activations."""

from torch import Tensor, nn


def _divide(module: nn.Module, _args: object, output: Tensor) -> Tensor:
    """Pickles name it by this path."""
    return (output / module.scales).to(output.dtype)  # type: ignore[operator]


def divide_output(module: nn.Module, scales: Tensor) -> None:
    module.register_buffer("scales", scales)
    module.register_forward_hook(_divide)


def is_divided(module: nn.Module) -> bool:
    return _divide in module._forward_hooks.values()
