"""Give a command's Python function the fields of `Options` as its keywords."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from trtready.options import Options
from trtready.report import Report

P = ParamSpec("P")
T = TypeVar("T")


def with_keywords_of(
    _: Callable[P, Options],
) -> Callable[[Callable[[T, Options], Report]], Callable[Concatenate[T, P], Report]]:
    """Type checkers then know each keyword, though the options are written down only once."""

    def wrap(function: Callable[[T, Options], Report]) -> Callable[Concatenate[T, P], Report]:
        def call(subject: T, /, *extra: P.args, **options: P.kwargs) -> Report:
            if extra:
                raise TypeError(f"{function.__name__}() takes its options by keyword")
            return function(subject, Options.from_mapping(options))

        call.__name__, call.__qualname__, call.__doc__ = function.__name__, function.__name__, function.__doc__
        return call

    return wrap
