import contextlib

import pytest
from support.targets import GPU

from fuzzer.__main__ import fuzz
from fuzzer.compare import shrink
from fuzzer.products import generate_product
from fuzzer.programs import generate

pytestmark = pytest.mark.sampled


@pytest.mark.parametrize("first", [0, 1000])
@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90", GPU])
def test_random_programs_equal_eager(target, first):
    ran, reports = fuzz(range(first, first + 60), target, check_facts=target == "cpu")
    assert not reports
    assert ran >= 40


@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90", GPU])
def test_random_products_keep_their_bounds(target):
    ran, reports = fuzz(range(8), target, "products")
    assert not reports
    assert ran >= 6


@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90", GPU])
@pytest.mark.parametrize("kind", ["integers", "quantized"])
def test_random_narrow_products(kind, target):
    ran, reports = fuzz(range(5), target, kind)
    assert not reports
    assert ran >= 3


@pytest.mark.parametrize(("target", "first"), [("cpu", 0), ("gfx942", 3), ("sm_90", 61)])
def test_random_layers_keep_their_bounds(target, first):
    ran, reports = fuzz(range(first, first + 3), target, "layers")
    assert not reports
    assert ran >= 2


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_random_gradients_equal_eager(target):
    ran, reports = fuzz(range(10), target, "gradients")
    assert not reports
    assert ran >= 7


def test_shrinking_a_product_keeps_it_one():
    def shape_of(program):
        with contextlib.suppress(RuntimeError, NameError):
            return program.function()(*program.arguments("cpu"))[0].shape

    program = next(each for each in map(generate_product, range(99)) if len(each.lines) > 12)
    assert len(shrink(program, lambda each: shape_of(each) == shape_of(program)).lines) <= 3


def test_shrinking_keeps_only_what_the_failure_needs():
    program = next(each for each in map(generate, range(99)) if len(each.lines) > 8)
    culprit = program.lines[3]
    assert shrink(program, lambda each: culprit in each.lines).lines == (culprit,)
