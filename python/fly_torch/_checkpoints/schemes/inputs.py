"""What the schemes' settings for activations have in common. They are read only when the user asks
for the checkpoint's own, so that no other load is refused because of them."""

from torch import Tensor

from fly_torch._checkpoints.schemes.layer import Layer
from fly_torch._formats.format import FLOATS, describe
from fly_torch._nn.activations import Activations
from fly_torch._ops.activations import MODES, PUBLIC_MODES


def cannot_follow(what: str, value: object) -> ValueError:
    return ValueError(
        f'activations="checkpoint" cannot follow {what} {value!r:.400}: pass None, or one of '
        f"{PUBLIC_MODES}"
    )


def dynamic(mode: str | None, what: str, value: object) -> Activations:
    """The name may have been put together from settings."""
    if mode is None or mode not in MODES:
        raise cannot_follow(what, value)
    return Activations(mode)


def _one_each(layer: Layer, suffix: str, values: Tensor) -> Tensor:
    if values.numel() == 1:
        return values.float().reshape(())
    if layer.experts and values.squeeze().shape == layer.experts:
        return values.float().flatten()
    raise ValueError(f"expected {suffix[1:]} to be one value, but got {describe(values)}")


def scale(layer: Layer, *suffixes: str) -> Tensor:
    suffix = next(filter(layer.has, suffixes), suffixes[0])
    return _one_each(layer, suffix, layer.take(suffix, *FLOATS))


def static_fp8(layer: Layer) -> Activations:
    step = scale(layer, ".input_scale", ".activation_scale", ".qscale_act")
    return Activations("_static_fp8", (step,))


def static_int8(layer: Layer, step: str, zero_point: str | None) -> Activations:
    if zero_point is None:
        return Activations("_static_int8", (scale(layer, step),))
    scales = scale(layer, step), _one_each(layer, zero_point, layer.take(zero_point))
    return Activations("_static_asymmetric_int8", scales)


def nvfp4(layer: Layer, suffix: str) -> Activations:
    """A "global" scale divides, and the others multiply."""
    overall = scale(layer, suffix)
    return Activations("_nvfp4", (overall.reciprocal() if "global" in suffix else overall,))
