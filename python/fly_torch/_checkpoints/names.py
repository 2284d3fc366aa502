"""Where a stored tensor goes in a model, by transformers' own conversion mapping."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.core_model_loading import WeightConverter, WeightRenaming

# No model has this key. The tensors that became packed layers are renamed to it.
TAKEN = "<packed>"


class Route(NamedTuple):
    """A key of the model's state dict, and any conversion on the way there."""

    key: str
    converter: WeightConverter | None = None
    # Which of the converter's sources the tensor is.
    source: int = 0

    @property
    def keys(self) -> list[str]:
        """A conversion may fill several."""
        if self.converter is None:
            return [self.key]
        first, *others = self.converter.target_patterns
        return [self.key, *(self.key.replace(first, each) for each in others)]

    @property
    def steps(self) -> list[tuple[str, int | None]]:
        operations = self.converter.operations if self.converter else []
        return [(type(each).__name__, getattr(each, "dim", None)) for each in operations]


def _split(transforms: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    return (
        [each for each in transforms if isinstance(each, WeightRenaming)],
        [each for each in transforms if isinstance(each, WeightConverter)],
    )


class Names:
    """With `own`, a name that the model has is neither changed nor converted."""

    def __init__(self, model: nn.Module, own: bool, transforms: Iterable[Any]) -> None:
        self._model, self.own = model, own
        self.state = model.state_dict()
        self._prefix = getattr(model, "base_model_prefix", None) or None
        self._renamings, self._converters = _split(transforms)
        self._routes: dict[str, Route | None] = {}
        self._stored_shapes: dict[str, dict[str, Sequence[int]]] = {}

    def notice(self, stored: Iterable[str]) -> None:
        """Some renamings apply only once they have seen a certain name."""
        if any(type(each).__name__ == "GroupWeightRename" for each in self._renamings):
            for key in stored:
                loading.apply_renamings(key, self._renamings)

    def spellings(self, stored: str) -> list[str]:
        """What a name may be in the model with no conversion, the likeliest first."""
        names = [loading.apply_renamings(stored, self._renamings), stored]
        prefix = f"{self._prefix}." if self._prefix else ""
        return [
            spelling
            for name in (names[::-1] if self.own else names)
            for spelling in (name, name.removeprefix(prefix), prefix + name)
        ]

    def route(self, stored: str) -> Route | None:
        if stored not in self._routes:
            self._routes[stored] = self._route(stored)
        return self._routes[stored]

    def _route(self, stored: str) -> Route | None:
        plain, _ = loading.rename_source_key(stored, [], [], self._prefix, self.state)
        if self.own and plain in self.state:
            return Route(plain)
        key, pattern = loading.rename_source_key(
            stored, self._renamings, self._converters, self._prefix, self.state
        )
        if key not in self.state:
            return Route(plain) if stored in self.state else None
        if pattern is None:
            return Route(key)
        renamed = loading.apply_renamings(stored, self._renamings)
        converter = next(each for each in self._converters if each.rename_source_key(renamed)[1])
        return Route(key, converter, converter.source_patterns.index(pattern))

    def shape_before(self, stored: str, route: Route) -> Sequence[int] | None:
        """The shape that a stored tensor needs: the conversion runs backwards, on no data."""
        if route.converter is None:
            return self.state[route.key].shape  # type: ignore[no-any-return]
        if route.key not in self._stored_shapes:
            reverse = route.converter.reverse_transform()
            for key, pattern in zip(route.keys, reverse.source_patterns, strict=True):
                reverse.add_tensor(key, key, pattern, self.state[key].to("meta"))
            name = reverse.rename_source_key(route.key)[0]
            made = reverse.convert(name, model=self._model, config=self._model.config)  # type: ignore[attr-defined]
            self._stored_shapes[route.key] = {key: each.shape for key, each in made.items()}
        shapes = self._stored_shapes[route.key]
        return next((shapes[each] for each in self.spellings(stored) if each in shapes), None)


class _Renaming(WeightRenaming):
    """The model's renamings, for all but the settled keys."""

    def __init__(self, settled: dict[str, str], renamings: list[Any]) -> None:
        super().__init__("settled", "settled")
        self._settled, self._renamings = settled, renamings

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        key = self._settled.get(source_key)
        return key or loading.apply_renamings(source_key, self._renamings), None


class _Unconverted(WeightConverter):
    """Only the first converter that matches a key applies, so this keeps the others away."""

    def __init__(self, keys: set[str]) -> None:
        super().__init__("settled", "settled", [loading._IdentityOp()])
        self._keys = keys

    def __deepcopy__(self, _memo: object) -> "_Unconverted":
        return _Unconverted(self._keys)

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return source_key, "settled" if source_key in self._keys else None

    def convert(self, layer_name: str, *_: Any, **__: Any) -> dict[str, list[Tensor]]:
        return {layer_name: self.materialize_tensors()["settled"]}


def with_settled(transforms: list[Any], settled: dict[str, str]) -> list[Any]:
    """A conversion mapping under which each settled key goes straight to its key in the model."""
    renamings, converters = _split(transforms)
    return [_Renaming(settled, renamings), _Unconverted(set(settled.values())), *converters]
