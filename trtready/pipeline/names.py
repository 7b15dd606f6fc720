"""Find out which of the inputs that share a dimension's name have to share its size."""

from collections.abc import Sequence
from dataclasses import replace

from trtready.graph import dims
from trtready.graph.dims import Dim
from trtready.graph.files import Source
from trtready.graph.load import claim_of
from trtready.options import Options
from trtready.pipeline.batch import has_freed_a_batch
from trtready.pipeline.folding import Folded, fold_graph
from trtready.profiles.declared import Owners, every_input_apart
from trtready.profiles.request import Shapes
from trtready.rewrite.settings import Settings
from trtready.shapes.namesakes import AllJoined


def survey_names(source: Source, options: Options, examples: Sequence[Shapes], settings: Settings) -> Owners:
    """Fold the model with a symbol for each input's own sizes, and return which of them the operators join.

    The inputs of most models meet in the first layer, and the survey ends there.
    """
    apart = every_input_apart(source.proto.graph.input)
    if not apart:
        return {}
    try:
        folded = fold_graph(source, options, examples, replace(settings, owners=apart), is_survey=True)
    except AllJoined:
        return {}
    batch = _batch_name(folded) if _has_baked_batch(folded) else None
    first_with: dict[tuple[str, Dim], str] = {}
    return {
        (dim, name): first_with.setdefault((dim, dims.resolve(size)), name)
        for (dim, name), size in folded.declared.shared.items()
        if dim != batch and not folded.driver.solver.namesakes.is_joined(dim)
    }


def with_one_batch(owners: Owners, source: Source) -> Owners:
    """Return the owners with every name on a first axis believed: a batch that is freed is freed in every input."""
    shapes = (claim_of(info.type).shape for info in source.proto.graph.input)
    batches = {shape[0] for shape in shapes if shape}
    return {(dim, name): owner for (dim, name), owner in owners.items() if dim not in batches}


def _batch_name(folded: Folded) -> str | None:
    batch = folded.declared.batch
    return next((dim for (dim, _), size in folded.declared.shared.items() if batch and size == batch[0]), None)


def _has_baked_batch(folded: Folded) -> bool:
    """Whether a batch was freed, or an operator has pinned that of some input to a number."""
    batch = _batch_name(folded)
    sizes = (size for (dim, _), size in folded.declared.shared.items() if dim == batch)
    return has_freed_a_batch(folded) or any(isinstance(dims.resolve(size), int) for size in sizes)
