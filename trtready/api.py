"""The commands that take `Options`, as functions whose keywords are its fields."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from trtready.options import Options, StrPath
from trtready.pipeline.prepare import run_check, run_prepare
from trtready.pipeline.sources import ModelLike
from trtready.report import Report

P = ParamSpec("P")
T = TypeVar("T")


def _with_keywords_of(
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


@_with_keywords_of(Options)
def prepare(model: ModelLike, options: Options) -> Report:
    """Repair the model, build its engine, check it, and write the output folder.

    The model is a path, an `onnx.ModelProto` or an `onnx_graphsurgeon.Graph`, and is not changed.
    A blocked model is a `Report` too. Input that cannot be read raises `InputError`.
    """
    return run_prepare(model, options)


@_with_keywords_of(Options)
def check(model: ModelLike, options: Options) -> Report:
    """Say what would be repaired and what blocks. Nothing is written, built or run."""
    return run_check(model, options)


@_with_keywords_of(Options)
def verify(folder: StrPath, options: Options) -> Report:
    """Run the engine in an output folder against the folder's model. Raises `MachineError` without a GPU."""
    from trtready.pipeline.verify import run_verify

    return run_verify(folder, options)
