"""Imports an integration as soon as its library is imported, so that `import fly_torch` need not
import any library, and the user need not mind the order."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Loader:
    """Stands in for a module's own loader, until that runs."""

    def __init__(self, loader: Any, integration: str) -> None:
        self._loader, self._integration = loader, integration

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _integrate(self._integration, module.__name__)


class _Finder:
    def __init__(self, integrations: dict[str, str]) -> None:
        self._integrations = integrations

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._integrations:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = _Loader(spec.loader, self._integrations[name])  # type: ignore[assignment]
                return spec
        return None


def _integrate(integration: str, module: str) -> None:
    """A release of a library that we do not fit must still import for its other users."""
    try:
        importlib.import_module(integration)
    except (ImportError, AttributeError) as error:
        library = module.partition(".")[0]
        warnings.warn(f"packed layers do not work with this {library}: {error}", stacklevel=2)


def import_after(integrations: dict[str, str]) -> None:
    """The keys name other libraries' modules, and the values our own."""
    sys.meta_path.insert(0, _Finder(integrations))
    for module in [each for each in integrations if each in sys.modules]:
        _integrate(integrations[module], module)
