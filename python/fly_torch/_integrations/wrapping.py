"""For the places where a library has no hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap_method(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the method as it was, and then each call's arguments."""
    before = inspect.getattr_static(owner, name)
    is_marked = isinstance(before, classmethod | staticmethod)
    function = before.__func__ if is_marked else before

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    setattr(owner, name, type(before)(method) if is_marked else method)
