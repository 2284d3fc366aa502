"""The dense model that a packed one must agree with."""

import copy

import fly_torch
import torch
from fly_torch._nn.packed import Packed
from fly_torch._nn.slots import slots


def packed_names(model):
    modules = dict(model.named_modules(remove_duplicate=False))
    return [name for name in slots(model) if isinstance(modules.get(name), Packed)]


def packed_and_twin(dense, format, **options):
    """A packed copy. The dense model gets the weights that went through the format."""
    model = fly_torch.quantize_(copy.deepcopy(dense), format, **options)
    places, done = slots(dense), set()
    for name in packed_names(model):
        weight = dense.get_parameter(places[name].weight)
        if weight not in done:
            done.add(weight)
            rows = weight.detach().mT if places[name].transposed else weight.detach()
            parts = torch.ops.fly.quantize(rows, format)
            rows.copy_(torch.ops.fly.dequantize(parts, format, rows.dtype, rows.shape))
    return model, dense


def assert_near(actual, expected, bound=2e-5):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    assert (actual - expected).norm() <= bound * expected.norm()


def saved_for_backward(work):
    """What `work` gives, and the sizes of the float tensors that autograd keeps for it."""
    sizes = []

    def note(tensor):
        sizes.extend([tensor.numel()] * tensor.is_floating_point())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return work(), sizes
