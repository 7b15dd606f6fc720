"""Decide how much of a model's trouble with its batch to put down to a size that the export baked in."""

from collections.abc import Callable

from trtready.graph import dims
from trtready.graph.load import claim_of
from trtready.pipeline.folding import Folded
from trtready.profiles.request import LARGEST
from trtready.profiles.sizing import Sizing
from trtready.repairs.batch import baked_batch

_OTHER_BATCH, _LEAST_SIZE, _USUAL_SIZE = 6, 2, 64
"""A model has a free batch if it runs at this batch size, with its other sizes near the usual one."""


def fold_with_the_right_batch(fold: Callable[[bool, bool], Folded], dynamic_batch: bool) -> Folded:
    """Fold the model as it stands. Only if that goes wrong, fold it again with more taken for a baked batch.

    `fold` takes the settings `free_every_batch` and `symbolic_batch`.
    """
    folded = fold(dynamic_batch, dynamic_batch)
    if dynamic_batch:
        return folded
    if folded.request.fixed and _is_faulty(folded):
        symbolic = fold(False, True)
        if any(use.rule == baked_batch.__name__ for use in symbolic.driver.uses):
            folded = symbolic
    if _loses_batch(folded):
        freed = fold(True, folded.driver.settings.symbolic_batch)
        if not _loses_batch(freed) and not _is_faulty(freed):
            folded = freed
    return folded


def _is_faulty(folded: Folded) -> bool:
    return any(node.fault for node in folded.model.graph.walk())


def _loses_batch(folded: Folded) -> bool:
    """Whether the model runs at one batch size only, or an output declared with the batch starts with a number."""
    model = folded.model
    batch = dims.as_symbol(folded.declared.batch[0]) if folded.declared.batch else None
    if batch is None or not folded.driver.may_hide_a_batch:
        return False
    sizing = Sizing(model, folded.driver.solver)
    wish = dict.fromkeys(sizing.symbols, _USUAL_SIZE) | {batch: _OTHER_BATCH}
    if sizing.nearest(wish, [batch], dict.fromkeys(sizing.symbols, (_LEAST_SIZE, LARGEST))) is None:
        return True
    for name, value in zip(model.output_names, model.graph.outputs, strict=True):
        stated = claim_of(model.declared_outputs[name].type).shape if name in model.declared_outputs else None
        if stated and stated[0] == batch.name and value.shape and isinstance(dims.resolve(value.dims[0]), int):
            return True
    return False
