"""Standard operators in place of the plugins that the target keeps, so that ONNX Runtime can run the model."""

from trtready.graph import Model, Node
from trtready.graph.clone import clone
from trtready.graph.naming import assign_names
from trtready.graph.nms_plugins import nms_plugin_of
from trtready.repairs.catalogue import all_rules
from trtready.repairs.nms_plugins import nms_plugin
from trtready.rewrite.driver import Driver
from trtready.rewrite.rule import Phase
from trtready.rewrite.settings import Settings
from trtready.shapes.solver import Solver
from trtready.target import Target


def without_plugins(model: Model) -> Model:
    """Return a copy with the NMS plugins spelled out, or the model itself if it has none whose shapes are inferred."""
    if not any(map(_has_a_stand_in, model.graph.walk())):
        return model
    twin = clone(model).model
    for node in filter(_has_a_stand_in, twin.graph.walk()):
        node.dirty = True
    settings = Settings(Target("rtx"), rules=[all_rules()[nms_plugin.__name__]], constants_only=True)
    Driver(twin, Solver(twin.space), settings).run([Phase.MEND])
    assign_names(twin)
    return twin


def _has_a_stand_in(node: Node) -> bool:
    return nms_plugin_of(node) is not None and not node.version and node.output.shape is not None
