"""The result of the work on a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trtready.graph import Model, Node, schemas
from trtready.profiles.declared import Declared
from trtready.profiles.plan import ProfilePlan
from trtready.profiles.readings import Reading
from trtready.report.findings import Blocker, Repair
from trtready.report.tuning import Tuning
from trtready.rewrite.driver import Use
from trtready.rewrite.settings import Settings


@dataclass(frozen=True)
class Prepared:
    """A folded and repaired model, with its profiles and what was found on the way."""

    model: Model
    plan: ProfilePlan
    declared: Declared
    settings: Settings
    """What the driver was told, so that a reference can be made in the same way."""
    original_types: Mapping[str, int]
    """The element types of the original's inputs and outputs."""
    source_nodes: int
    source_opset: int
    readings: Mapping[str, Reading] = field(default_factory=dict)
    """What the original's operators show about each input."""
    uses: Sequence[Use] = ()
    repairs: Sequence[Repair] = ()
    speed_uses: Sequence[Use] = ()
    speedups: Sequence[Repair] = ()
    """The rewrites for speed, which are no repairs."""
    tuning: Tuning | None = None
    blockers: Sequence[Blocker] = ()
    notes: Sequence[str] = ()
    overrules_original: bool = False
    """Whether a repair, on evidence of the exporter, read a node that runs in another way than ONNX does."""
    seconds: Mapping[str, float] = field(default_factory=dict)

    @property
    def foreign_nodes(self) -> list[Node]:
        """The nodes whose operator ONNX does not define: plugins, at best."""
        return [node for node in self.model.graph.walk() if schemas.signature(node.op) is None]
