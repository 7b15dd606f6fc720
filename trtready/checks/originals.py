"""The user's model in the forms that can serve as a reference."""

from collections.abc import Callable, Collection, Sequence

from trtready.checks import variants
from trtready.graph import Model, dtypes, schemas
from trtready.graph.files import Source
from trtready.graph.naming import assign_names
from trtready.rewrite.rule import Phase, Rule


class Originals:
    """Each form is made when it is first needed."""

    def __init__(
        self,
        source: Source,
        load: Callable[[], Model],
        repair: Callable[[Collection[str]], Model],
        used: Sequence[Rule],
        overruled: bool,
        drawing: Collection[str] = (),
    ) -> None:
        """`repair` returns the original with only the named rules applied. `used` are the prepared model's rules."""
        self.source, self._load, self._repair = source, load, repair
        self.drawing = sorted(drawing)
        """The rules that rewrote a random node. Only a reference that has them too can be given the same draws."""
        self.overruled = overruled or bool(drawing)
        """Whether a valid node is meant otherwise than it runs, on the exporter's evidence or the user's word."""
        self._untouched: Model | None = None
        self._repaired: dict[tuple[str, ...], Model] = {}
        rules = [rule for rule in used if rule.on_node or rule.on_model]
        self.interpreted = [rule.name for rule in rules if rule.kind == "interpretation" or rule.name in drawing]
        """The rules that gave a meaning to an invalid or foreign node, or fixable draws to a random one."""
        self.mended = [rule.name for rule in rules if rule.phase == Phase.MEND]
        """The rules without which no runtime may load the model."""

    @property
    def untouched(self) -> Model:
        """The original as it was read. An opset past the newest known one is lowered, if no operator needs it."""
        if self._untouched is None:
            model = self._untouched = self._load()
            if model.opsets[""] > schemas.NEWEST and not model.functions:
                standard = {node.op for node in model.graph.walk() if "::" not in node.op}
                versions = [found.schema.since_version for found in map(schemas.signature, standard) if found]
                model.opsets[""] = max([schemas.NEWEST, *versions])
        return self._untouched

    def with_repairs(self, rules: Sequence[str]) -> tuple[str, Model]:
        """Return a name for the original in the working opset with only these repairs, and the model."""
        key = tuple(dict.fromkeys(rules))
        if key not in self._repaired:
            model = self._repair(key)
            assign_names(model)
            if variants.uses_type(model, dtypes.BFLOAT16):
                model = variants.in_float32(model, frozenset({dtypes.BFLOAT16}))
            self._repaired[key] = model
        return f"the original ({'mended just enough to run' if key else 'in a newer opset'})", self._repaired[key]
