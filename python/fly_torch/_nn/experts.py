"""Experts on packed weights.

A projection is a `PackedLinear` of [experts, N, K]. Where its experts' parts do not stack, it is a
list of `PackedLinear`, and until it is packed it is the model's own parameter.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fly_torch._formats import find_format
from fly_torch._formats.format import Share
from fly_torch._nn.activations import Activations, one_if_equal
from fly_torch._nn.layers import PackedLinear
from fly_torch._nn.packed import layout_of

# The rows that share one copy of a dense expert.
_TILE_ROWS = (64, 16, 4)


class Experts(nn.Module):
    """The attributes, and the methods that it calls, are those of transformers' experts."""

    has_gate = is_concatenated = True
    is_transposed = has_post_expert_norm = _is_expert_parallel = False

    def _project(self, name: str, x: Tensor, ids: Tensor) -> Tensor:
        projection = getattr(self, name)
        if not isinstance(projection, PackedLinear) or "_hf_hook" not in projection.__dict__:
            return self._product(name, projection, x, ids)
        # accelerate fetches an offloaded layer's tensors when it is called, and this one is not.
        hook: Any = projection._hf_hook
        hook.pre_forward(projection)
        return hook.post_forward(projection, self._product(name, projection, x, ids))  # type: ignore[no-any-return]

    def _product(self, name: str, projection: Any, x: Tensor, ids: Tensor) -> Tensor:
        if isinstance(projection, PackedLinear) and not projection._is_plain:
            return projection._multiply(x, projection.bias, ids=ids)
        rows = x if x.ndim > ids.ndim else x[:, None].expand(*ids.shape, -1)
        if isinstance(projection, nn.ModuleList):
            return _one_by_one(projection, rows, ids)
        if isinstance(projection, PackedLinear):
            weights, bias = projection.parts[0].mT[ids].to(x.dtype), projection.bias
        else:
            weights = (projection if self.is_transposed else projection.mT)[ids]
            bias = getattr(self, f"{name}_bias", None)
        tiles = rows[..., None, :] if rows.ndim < weights.ndim else rows
        result: Tensor = (
            tiles @ weights if bias is None else tiles @ weights + bias[ids][..., None, :]
        )
        return result.view(*rows.shape[:-1], -1)

    def _apply_experts(self, x: Tensor, ids: Tensor) -> Tensor:
        own: Any = self
        if not self.has_gate:
            hidden = own.act_fn(self._project("up_proj", x, ids))
        elif "gate_proj" in self._modules:
            halves = [self._project(name, x, ids) for name in ("gate_proj", "up_proj")]
            both = torch.stack(halves, -2 if self.is_concatenated else -1).flatten(-2)
            hidden = own._apply_gate(both)
        else:
            hidden = own._apply_gate(self._project("gate_up_proj", x, ids))
        return self._project("down_proj", hidden, ids)

    def _count_experts(self) -> int:
        down: Any = self.down_proj
        return down._shape[0] if isinstance(down, PackedLinear) else len(down)

    def _has_dense_weights(self) -> bool:
        """`moe_linear` sorts the rows of packed ones by itself."""
        names = "gate_up_proj", "gate_proj", "up_proj", "down_proj"
        projections = [getattr(self, name, None) for name in names]
        return any(
            each._is_plain if isinstance(each, PackedLinear) else isinstance(each, Tensor)
            for each in projections
        )

    def _routed(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        experts = self._count_experts()
        # An id past the last stands for no expert.
        is_routed = ids < experts if self._is_expert_parallel else None
        ids = ids if is_routed is None else ids.clamp(max=experts - 1)
        for height in _TILE_ROWS if self._has_dense_weights() else ():
            if ids.numel() >= height * experts:
                tokens, tile_ids, places = _tiles(ids, experts, height)
                results = self._apply_experts(x[tokens], tile_ids).flatten(0, 1)[places]
                break
        else:
            results = self._apply_experts(x, ids)
        if self.has_post_expert_norm:
            norm: Any = self._apply_post_expert_norm
            results = norm(results.flatten(0, 1), ids.flatten()).view(results.shape)
        if is_routed is not None:
            results = results.where(is_routed[..., None], 0)
        return (results * shares[..., None]).sum(-2).to(x.dtype)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
        **other_names: Tensor,
    ) -> Tensor:
        ids = other_names["router_indices"] if top_k_index is None else top_k_index
        shares = other_names["routing_weights"] if top_k_weights is None else top_k_weights
        return self._routed(hidden_states, ids, shares)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Hands a dense projection on to the layers that pack it."""
        for name, projection in self._modules.items():
            is_list = isinstance(projection, nn.ModuleList)
            layer = next(iter(projection), None) if is_list else projection  # type: ignore[call-overload]
            if not getattr(layer, "_takes_dense", False):
                continue
            for ending, key in (("", "weight"), ("_bias", "bias")):
                if (dense := state.pop(prefix + name + ending, None)) is None:
                    continue
                pieces = (
                    {f".{at}": each for at, each in enumerate(dense)} if is_list else {"": dense}
                )
                state.update({f"{prefix}{name}{at}.{key}": each for at, each in pieces.items()})
        super()._load_from_state_dict(state, prefix, *args)


class EvenExperts(Experts):
    """Llama 4's: its caller gives each expert an equal run of the rows."""

    is_transposed = True

    def _apply_gate(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        result: Tensor = up * self.act_fn(gate)  # type: ignore[operator]
        return result

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        experts, width = self._count_experts(), hidden_states.shape[-1]
        ids = torch.arange(experts, device=hidden_states.device)
        return self._apply_experts(hidden_states.view(experts, -1, width), ids).view(-1, width)


class PackedExperts(Experts):
    """gpt-oss's, without transformers. The first release's pickles hold it."""

    __module__ = "fly_torch._checkpoints.experts"

    is_concatenated, is_transposed = False, True

    def __init__(self, alpha: float, limit: float) -> None:
        super().__init__()
        self.alpha, self.limit = alpha, limit

    def _apply_gate(self, both: Tensor) -> Tensor:
        gate = both[..., ::2].clamp(max=self.limit)
        up = both[..., 1::2].clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(gate * self.alpha))


def _tiles(chosen: Tensor, experts: int, height: int) -> tuple[Tensor, Tensor, Tensor]:
    """Lays the tokens out in tiles of one expert each: the tokens, each tile's expert, and where
    each choice went. No size depends on the data, so nothing waits for the device."""
    count, device = chosen.numel(), chosen.device
    ids, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(experts + 1, device=device))
    tiles = (starts.diff() + height - 1) // height
    padding = (tiles.cumsum(0) - tiles) * height - starts[:-1]
    places = torch.arange(count, device=device) + padding[ids]
    # Rows that no choice fills compute on the first token, and are never read.
    most = (count + experts * (height - 1)) // height
    tokens = order.new_zeros(most * height).scatter(0, places, order // chosen.shape[-1])
    return (
        tokens.view(most, height),
        ids.new_zeros(most).scatter(0, places // height, ids),
        torch.empty_like(order).scatter(0, order, places).view(chosen.shape),
    )


def _one_by_one(layers: nn.ModuleList, rows: Tensor, ids: Tensor) -> Tensor:
    """It waits for the device, to learn which experts were chosen."""
    flat, (chosen, order) = rows.flatten(0, ids.ndim - 1), ids.flatten().sort(stable=True)
    runs = flat[order].split(chosen.bincount(minlength=len(layers)).tolist())
    results = [layer(run) for layer, run in zip(layers, runs, strict=True) if len(run)]
    result = torch.cat(results or [layers[0](flat)])[order.argsort()]
    return result.view(*rows.shape[:-1], result.shape[-1])


def pieces_of(weight: Tensor, format: str) -> dict[str, Tensor]:
    """What is quantised at once, by how its name ends. A user's format takes single experts."""
    if weight.ndim == 2 or find_format(format).stacks:
        return {"": weight}
    return {f".{expert}": each for expert, each in enumerate(weight)}


def _stacked_parts(layers: Sequence[PackedLinear]) -> list[list[Tensor]]:
    """The ways in which a format may take them."""
    first = layers[0]
    if first.format in ("nf4", "fp4"):
        # Blocks run over the flattened weight, so they must end where an expert does.
        whole = Share(first._shape, 0, 0, 1)
        codes, scales, books = zip(
            *(find_format(first.format).shard(each.parts, whole) for each in layers), strict=True
        )
        alike = all(each.is_meta or torch.equal(each, books[0]) for each in books)
        return [[torch.cat(codes), torch.cat(scales), books[0].clone()]] * alike
    parts = [torch.stack(same) for same in zip(*(each.parts for each in layers), strict=True)]
    return [parts, [each.flatten() if each[0].numel() == 1 else each for each in parts]]


def _stacked_activations(layers: Sequence[PackedLinear]) -> Activations | None:
    if (mode := layers[0]._mode) is None:
        return None
    scales = map(torch.stack, zip(*(each._scales for each in layers), strict=True))
    return Activations(mode, tuple(map(one_if_equal, scales)))


def stack(name: str, layers: Sequence[PackedLinear]) -> dict[str, PackedLinear]:
    """A projection of the experts `layers`: one layer by this name, or else each by its own."""
    first = layers[0]
    wanted = first.format, first._mode, layout_of(*first.parts, None)
    alike = all((it.format, it._mode, layout_of(*it.parts, it.order)) == wanted for it in layers)
    if alike and find_format(first.format).stacks:
        biases = [each.bias for each in layers]
        bias = next((each for each in biases if each is not None), None)
        if bias is not None:
            none = torch.zeros_like(bias)
            bias = torch.stack([none if each is None else each.detach() for each in biases])  # type: ignore[assignment]
        with contextlib.suppress(ValueError):
            for parts in _stacked_parts(layers):
                with contextlib.suppress(ValueError):
                    shape = (len(layers), *first._shape)
                    stacked = PackedLinear(parts, first.format, bias, shape)
                    return {name: stacked._quantizing(_stacked_activations(layers))}
    return {f"{name}.{expert}": each for expert, each in enumerate(layers)}
