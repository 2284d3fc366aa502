"""The op that stands for attention until fusion makes a kernel of it."""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("fly::_attend", mutates_args=())
def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    keeps: Tensor | None,
    sinks: Tensor | None,
    scale: float,
) -> Tensor:
    """As `graph.attention`. This runs only where its sizes have no formula."""
    if sinks is None:
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale).contiguous()
    scores = queries.float() @ keys.float().mT * scale
    scores = scores if keeps is None else scores.where(keeps, 0)
    scores = scores if mask is None else scores + mask
    weights = torch.cat([scores, sinks[..., None]], -1).softmax(-1)[..., :-1]
    return (weights @ values.float()).to(queries.dtype)


@attend.register_fake
def _attend_without_data(queries: Tensor, _keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return queries.new_empty(*queries.shape[:3], values.shape[3])
