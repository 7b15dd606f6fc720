"""A model with every layer fitted, from which any choice of quantised layers can be written."""

from collections.abc import Collection, Iterable

from threadpoolctl import threadpool_limits

from trtready.backends.onnxruntime import Provider
from trtready.checks.setup import CheckSetup
from trtready.graph import Model, Node, dtypes
from trtready.graph.clone import clone
from trtready.graph.collector import free_recent_copies
from trtready.graph.naming import assign_names
from trtready.inputs.calibration import Calibration
from trtready.option_values import split_io_precision
from trtready.precision import TYPES, needs
from trtready.precision.boundary import chosen_ports
from trtready.precision.plan import Conversion, boundary_types, widened
from trtready.quantisation.fitting import Fitted, Fitter
from trtready.quantisation.formats import FORMATS
from trtready.quantisation.layers import Layer, Survey, Table, survey
from trtready.quantisation.measuring import measure
from trtready.quantisation.writing import write_quantised
from trtready.rewrite.opsets import opset_to_save

Unit = Layer | Table
"""What is quantised or left as a whole."""

_BLOCKS = {"rtx": (16, 32, 64), "tensorrt": (64,)}
"""The sizes of int4 blocks, of which a layer takes the largest that fits. Classic TensorRT has none below 64."""


class Draft:
    """`model` is the prepared one in float32. Nothing can be written before `fit`."""

    def __init__(self, setup: CheckSetup, unquantised: Collection[str] = ()) -> None:
        """`unquantised` names the user's nodes that TensorRT did not run in the quantised type."""
        self._setup, self._target = setup, setup.prepared.settings.target
        self.kind = FORMATS[setup.options.precision or ""]
        self._blocks = _BLOCKS[self._target.name] if self.kind.weights_only else ()
        self.model = widened(setup.prepared.model, self._target)
        assign_names(self.model)
        self.survey = self._survey(unquantised)
        self.fitted: dict[Unit, Fitted] = {}
        """In running order, with the tables first."""

    def fit(self, samples: Calibration, provider: Provider, keep_float32: Collection[str] = ()) -> None:
        """Calibrate, choose what may be float16, and fit every layer. Raises RunError."""
        setup, layers = self._setup, self.survey.layers
        measured = measure(setup, self.model, layers, samples, provider)
        self.conversion = Conversion(self.model, dtypes.FLOAT16, measured.ranges, self._target, setup.options.keep_fp32)
        self.conversion.exclude(keep_float32, "TensorRT failed on it in half precision")
        self.kept = self.conversion.kept({})
        assign_names(self.model)
        types = {node: dtypes.FLOAT if node in self.kept else dtypes.FLOAT16 for node in self.model.graph.walk()}
        fitter = Fitter(self.kind, self._blocks, types, setup.scratch() / "quantised.weights")
        self.fitted = {table: fitter.table(table) for table in self.survey.tables}
        # The products are small and many. On a busy machine, BLAS's threads make them several times slower.
        with threadpool_limits(1):
            for index, layer in enumerate(layers):
                setup.listener("Rounding the weights", index / len(layers))
                seen = measured.statistics[layer]
                if reason := measured.obstacle(layer):
                    self.survey.left |= {product.node: reason for product in layer.products}
                else:
                    self.fitted[layer] = fitter.layer(layer, seen)
                seen.file.unlink(missing_ok=True)

    def give_up_float16(self) -> None:
        """From now on, write all that is not quantised in float32."""
        reason = "float16 cost too much of the loss that is allowed"
        self.kept = self.conversion.kept({node: reason for group in self.conversion.groups for node in group})

    def written(self, units: Iterable[Unit]) -> Model:
        """Return the model with these units quantised, and the rest in float16 where that is safe."""
        return self._quantised(self._converted(self.kept), units)

    def in_float16(self) -> Model:
        """Return the model with nothing quantised, and in float16 even if that was given up."""
        return self._quantised(self._converted(self.conversion.kept({})), ())

    def alone(self, units: Iterable[Unit]) -> Model:
        """Return the model with these units quantised, and the rest in float32."""
        free_recent_copies()
        return self._quantised(clone(self.model).model, units)

    def share(self, units: Iterable[Unit]) -> float:
        """Return the units' share of all multiply-adds."""
        return sum(unit.work for unit in units if isinstance(unit, Layer)) / (sum(self.survey.work.values()) or 1)

    def _converted(self, kept: dict[Node, str]) -> Model:
        io_precision = self._setup.options.io_precision
        io_type, ports = TYPES.get(split_io_precision(io_precision)[1]), chosen_ports(self.model, io_precision)
        return self.conversion.result(kept, boundary_types(self.model, io_type, ports))

    def _quantised(self, model: Model, units: Iterable[Unit]) -> Model:
        write_quantised(model, (self.fitted[unit] for unit in units), self.kind)
        model.opsets[""] = opset_to_save(model)
        return model

    def _survey(self, unquantised: Collection[str]) -> Survey:
        nodes = list(self.model.graph.walk())
        excluded: dict[Node, str] = {
            node: f"TensorRT does not run it in {self.kind.name}" for node in nodes if node.origin[0] in unquantised
        }
        for text in self._setup.options.keep_fp32:
            excluded |= dict.fromkeys(needs.asked_for(nodes, text), f"--keep-fp32 {text} names it")
        return survey(self.model, self._setup.prepared.plan.points[0][1], self._blocks, excluded)
