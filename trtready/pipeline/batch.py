"""Decide how much of a model's trouble with its batch to put down to a size that the export baked in."""

from collections.abc import Callable

from trtready.graph import Model, dims
from trtready.graph.dims import Symbol
from trtready.graph.load import claim_of
from trtready.pipeline.folding import Folded, is_faulty
from trtready.profiles.request import LARGEST
from trtready.profiles.sizing import Sizing
from trtready.repairs.batch import baked_batch

_OTHER_BATCH, _LEAST_SIZE, _USUAL_SIZE = 6, 2, 64
"""Where the search for another batch size starts, the least size that it takes, and the wish for the other sizes."""


def fold_with_the_right_batch(fold: Callable[[bool, bool], Folded], dynamic_batch: bool) -> Folded:
    """Fold the model as it stands. Only if that goes wrong, fold it again with more taken for a baked batch.

    `fold` takes the settings `free_every_batch` and `symbolic_batch`.
    """
    folded = fold(dynamic_batch, dynamic_batch)
    if dynamic_batch:
        return folded
    if folded.request.fixed and is_faulty(folded):
        symbolic = fold(False, True)
        if has_freed_a_batch(symbolic):
            folded = symbolic
    if _loses_batch(folded):
        freed = fold(True, folded.driver.settings.symbolic_batch)
        if not _loses_batch(freed) and not is_faulty(freed):
            folded = freed
    return folded


def has_freed_a_batch(folded: Folded) -> bool:
    return any(use.rule == baked_batch.__name__ for use in folded.driver.uses)


def _loses_batch(folded: Folded) -> bool:
    """Whether Reshapes that were left alone keep the model from taking a batch.

    A model that runs at some other size than 1 means what it computes there, whatever its outputs are declared as.
    Only where a baked batch was freed already, so that the original runs at one size, do the declarations count.
    """
    batch = dims.as_symbol(folded.declared.batch[0]) if folded.declared.batch else None
    if batch is None or not folded.driver.may_hide_a_batch:
        return False
    sizing = Sizing(folded.model, folded.driver.solver)
    wish = dict.fromkeys(sizing.symbols, _USUAL_SIZE)
    limits = dict.fromkeys(sizing.symbols, (_LEAST_SIZE, LARGEST))

    def runs_at(size: int) -> bool:
        return sizing.nearest(wish | {batch: size}, [batch], limits) is not None

    if has_freed_a_batch(folded):
        return not runs_at(_OTHER_BATCH) or _output_lost_batch(folded.model, batch)
    asked = [size for size in folded.driver.settings.ranges.get(batch, ()) if size > 1]
    if any(map(runs_at, (_OTHER_BATCH, *asked))):
        return False
    return sizing.nearest(wish | {batch: _OTHER_BATCH}, [], limits) is None


def _output_lost_batch(model: Model, batch: Symbol) -> bool:
    """Whether an output that is declared with the batch starts with a number."""
    for name, value in zip(model.output_names, model.graph.outputs, strict=True):
        stated = claim_of(model.declared_outputs[name].type).shape if name in model.declared_outputs else None
        if stated and stated[0] == batch.name and value.shape and isinstance(dims.resolve(value.dims[0]), int):
            return True
    return False
