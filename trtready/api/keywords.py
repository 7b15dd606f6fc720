"""Give a command's Python function the fields of `Options` as its keywords."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from trtready.options import Options

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


def with_keywords_of(
    _: Callable[P, Options],
) -> Callable[[Callable[[T, Options], R]], Callable[Concatenate[T, P], R]]:
    """Type checkers then know each keyword, though the options are written down only once."""

    def wrap(function: Callable[[T, Options], R]) -> Callable[Concatenate[T, P], R]:
        def call(subject: T, /, *extra: P.args, **options: P.kwargs) -> R:
            if extra:
                raise TypeError(f"{function.__name__}() takes its options by keyword")
            return function(subject, Options.from_mapping(options))

        call.__name__, call.__qualname__, call.__doc__ = function.__name__, function.__name__, function.__doc__
        return call

    return wrap
