"""Refuse the options that no model could make right, before any work is done."""

from trtready.backends.machine import Product, check_options, dotted, lacking
from trtready.errors import InputError
from trtready.options import Options
from trtready.output.triton import check_triton
from trtready.profiles.request import check_syntax


def preflight(options: Options, target: Product | None) -> None:
    """Raise InputError for a wrong value or a contradiction. `target` is None if another machine will build."""
    if target:
        check_options(target, options)
    check_triton(target or ("rtx" if options.target == "rtx" else "tensorrt"), options)
    if options.require_gpu and not options.build:
        raise InputError("--require-gpu needs an engine to run: drop it, or drop --no-build")
    if options.tune and not options.build:
        raise InputError("--tune compares engines: drop it, or drop --no-build")
    if options.data_loader_func_name and not options.data_loader_script:
        raise InputError("--data-loader-func-name needs --data-loader-script")
    _check_quantisation(options)
    check_syntax(options)
    _check_tolerances(options)
    if options.skip_rule:
        from trtready.pipeline.graph_stage import make_target

        make_target(target or "tensorrt", options)  # It refuses a name that is no rule's.


def _check_quantisation(options: Options) -> None:
    if options.quantises and not options.calibration:
        raise InputError(
            f"--precision {options.precision} needs real samples: give 32 or more with --calibration, "
            "as an .npz whose first axes count them, or a folder of pictures, WAV or NumPy files"
        )
    if not options.quantises and (options.calibration or options.max_error):
        given = "--calibration" if options.calibration else "--max-error"
        raise InputError(f"{given} is for quantising: add --int8, --fp8 or --int4")
    for capability in map(int, options.compute_capability):
        if lack := lacking(options.precision, capability):
            raise InputError(f"--compute-capability {dotted(capability)}: {lack}")


def _check_tolerances(options: Options) -> None:
    for option, texts in (("--rtol", options.rtol), ("--atol", options.atol), ("--max-error", options.max_error)):
        given: dict[str, float] = {}
        for text in texts:
            output, _, number = str(text).rpartition(":")
            if given.setdefault(output, float(number)) != float(number):
                raise InputError(f"{option} gives {repr(output) if output else 'all outputs'} two values: keep one")
