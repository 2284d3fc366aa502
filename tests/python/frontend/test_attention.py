"""Attention over keys and values that several heads share."""

import pytest
import torch
import torch.nn.functional as F
from fly_torch._frontend.trace import run_natively, trace


def repeated(x):
    batch, heads, length, depth = x.shape
    return x[:, :, None].expand(batch, heads, 3, length, depth).reshape(batch, -1, length, depth)


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, repeated(k), repeated(v), attn_mask=mask, scale=0.3)


def attend_to_old_keys(q, k, v, mask):
    keys, values = repeated(k), repeated(v)
    k *= 2
    return F.scaled_dot_product_attention(q, keys, values, attn_mask=mask)


@pytest.mark.parametrize(
    ("function", "tokens", "mask_heads", "copies"),
    [(attend, 1, 1, 0), (attend, 2, 1, 2), (attend, 1, 6, 2), (attend_to_old_keys, 1, 1, 2)],
)
def test_one_token_copies_no_keys(function, tokens, mask_heads, copies):
    q, mask = torch.randn(2, 6, tokens, 8), torch.randn(2, mask_heads, tokens, 5)
    k, v = torch.randn(2, 2, 2, 5, 8)
    result, fallbacks = trace(function, (q, k.clone(), v.clone(), mask), run_natively)
    torch.testing.assert_close(result, function(q, k, v, mask))
    assert sum("clone" in each.op for each in fallbacks) == copies
