"""Joint graphs: inputs that are overwritten, and activation checkpointing."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.targets import DEVICES, launches_during, place, random_bits
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)


def decode(packed):
    return (torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(torch.int8) - 8) * 0.01


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factors):
        ctx.save_for_backward(factors)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def direct(x, packed):
    scales = torch.full((16, 1), 127, dtype=torch.uint8, device=x.device)
    return torch.ops.fly.linear(x, [packed.view(16, 1, 16).clone(), scales], "mxfp4")


# Each reads a uint8[16, 16], and multiplies a float32[16, 32].
USES = {
    "a factor": lambda x, state: x[:, :16] * (state & 7).float(),
    "weights": lambda x, state: F.linear(x, decode(state)),
    "a view": lambda x, state: F.linear(x, decode(state.t())),
    "a slice": lambda x, state: x[3:9, :8] * state[3:9, ::2].float(),
    "indices": lambda x, state: x.flatten()[state.long()].square(),
    "a mask": lambda x, state: torch.where(state > 99, x[:, :16], 0).square(),
    "through Inductor": lambda x, state: x[:, :16] * (state >> 4).float().atan(),
    "a running total": lambda x, state: x[:, :16] * (state.cumsum(0) & 3),
    "the gradient alone": lambda x, state: ScaleGradient.apply(x[:, :16], state & 3),
    "the parts of a direct op": direct,
}
UPDATES = {
    "add": lambda state: state.add_(17),
    "zero": lambda state: state.zero_(),
    "rows": lambda state: state[2:7].bitwise_xor_(0x5A),
}


def check_gradient(use, update, state, device, eager_use=None):
    def function(x, state, use=use):
        result = use(x, state)
        update(state)
        return result

    x = torch.randn(16, 32, device=device, requires_grad=True)
    ours, theirs = (state.to(device, copy=True) for _ in range(2))
    actual, launches = launches_during(lambda: torch.compile(function, backend="fly")(x, ours))
    expected = function(x, theirs, eager_use or use)
    gradients = [torch.autograd.grad(each.sum(), x)[0] for each in (actual, expected)]
    torch.testing.assert_close((actual, ours, gradients[0]), (expected, theirs, gradients[1]))
    assert launches


@pytest.mark.parametrize("device", DEVICES)
class TestOverwrittenInputs:
    @pytest.mark.parametrize(
        ("use", "update"),
        [(use, "add") for use in USES]
        + [("weights", "rows"), ("weights", "zero"), ("the gradient alone", "zero")],
    )
    def test_integers(self, use, update, device):
        check_gradient(USES[use], UPDATES[update], random_bits(16, 16), device)

    def test_a_checkpoint_recomputes_from_what_it_first_read(self, device):
        """Eager's checkpoint reads the new values, so the right gradient is that without one."""

        def block(x, state):
            return F.linear(x, decode(state)).tanh()

        checkpointed = functools.partial(checkpoint, block, use_reentrant=False)
        check_gradient(checkpointed, UPDATES["add"], random_bits(16, 16), device, eager_use=block)

    def test_a_float_scale(self, device):
        packed = random_bits(16, 16).to(device)

        def use(x, scale):
            return F.linear(x, decode(packed) * scale)

        check_gradient(use, lambda scale: scale.mul_(3), torch.rand(16, 1), device)

    def test_a_scale_that_is_trained_and_updated_by_the_caller(self, device):
        def function(x, scale, packed):
            result = F.linear(x, decode(packed) * (scale + 1))
            scale.mul_(3)
            return result

        leaves = [torch.randn(size, device=device).requires_grad_() for size in ((4, 32), (16, 1))]
        packed = random_bits(16, 16).to(device)
        gradients = [
            torch.autograd.grad(each(leaves[0], leaves[1] * 1, packed).sum(), leaves)
            for each in (torch.compile(function, backend="fly"), function)
        ]
        torch.testing.assert_close(*gradients)

    def test_what_the_backward_pass_never_reads_is_not_copied(self, device):
        def function(x, steps):
            steps.add_(1)
            return x.tanh()

        args = torch.randn(9, device=device, requires_grad=True), random_bits(9).to(device)
        compiled = torch.compile(function, backend="fly")
        compiled(*args)
        assert launches_during(lambda: compiled(*args))[1] == 1


def save_products(_, op, *args, **kwargs):
    is_product = op is torch.ops.aten.mm.default or op is torch.ops.fly.linear.default
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


def own_linear(x, packed):
    return F.linear(x, decode(packed))


def direct_linear(x, packed):
    scales = torch.full(
        (len(packed), packed.shape[1] // 16), 120, dtype=torch.uint8, device=x.device
    )
    return torch.ops.fly.linear(x, [packed.unflatten(1, (-1, 16)), scales], "mxfp4")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("linear", [own_linear, direct_linear])
@pytest.mark.parametrize("selective", [False, True])
def test_a_checkpoint_saves_what_its_policy_says(selective, linear, device):
    contexts = functools.partial(create_selective_checkpoint_contexts, save_products)
    options = {"use_reentrant": False} | ({"context_fn": contexts} if selective else {})

    def block(x, up, down):
        return x + linear(F.silu(linear(x, up)), down)

    def model(x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = checkpoint(block, x, up, down, **options)
        return x

    weights = place([random_bits(*shape) for shape in [(512, 32), (64, 256)] * 2], device)
    x, saved = torch.randn(24, 64, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = torch.compile(model, backend="fly")(x, *weights)
    (gradient,), launches = launches_during(lambda: torch.autograd.grad(result.sum(), x))
    widths = [each.shape[-1] for each in saved if each.is_floating_point()]
    assert widths == ([512, 512] if selective else [64, 64])
    assert launches == (4 if selective else 6)
    expected = torch.autograd.grad(block(block(x, *weights[:2]), *weights[2:]).sum(), x)[0]
    torch.testing.assert_close(gradient, expected, atol=1e-4, rtol=1e-4)
