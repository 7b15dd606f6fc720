"""Give every node, tensor and dimension a name that means one thing."""

from trtready.graph import Graph, Model, Value, schemas
from trtready.graph.dims import Dim, Expr, Symbol, as_symbol, resolve, spell
from trtready.graph.edit import Editor

_LONGEST_EXPRESSION = 120


class Names:
    """Hands out each name once."""

    def __init__(self, taken: set[str] | None = None) -> None:
        self.taken = taken or set()
        self._counts: dict[str, int] = {}

    def claim(self, wish: str) -> str:
        name = wish
        while name in self.taken:
            self._counts[wish] = self._counts.get(wish, 0) + 1
            name = f"{wish}_{self._counts[wish]}"
        self.taken.add(name)
        return name


def assign_names(model: Model) -> list[Value]:
    """Name everything, the user's names first, and return the constants in use.

    ONNX wants each output of a graph to be a tensor of its own, made in that graph: Identity nodes see to that.
    """
    main = model.graph
    graphs = list(main.graphs())
    with Editor(model) as edit:
        for graph in graphs:
            _own_outputs(edit, graph, model.output_names if graph is main else None)
    for value, name in zip(main.outputs, model.output_names, strict=True):
        value.name = name
    settled = {*main.inputs, *main.outputs}
    tensors, labels = Names({value.name for value in settled}), Names()
    nodes = [node for graph in graphs for node in graph.nodes]
    for node in nodes:
        if node.name:
            node.name = labels.claim(node.name)
    for node in nodes:
        if not node.name and node.op == node.origin[1] and node.rules and node.origin[0] not in labels.taken:
            node.name = labels.claim(node.origin[0])
        elif not node.name:
            node.name = labels.claim(f"{node.origin[0]}/{schemas.split(node.op)[1]}")
    constants = list({value: None for node in nodes for value in node.inputs if value and value.tensor})
    values = [*(v for graph in graphs for v in graph.inputs), *(v for node in nodes for v in node.outputs), *constants]
    for value in values:
        if value.name and value not in settled:
            value.name = tensors.claim(value.name)
    for value in values:
        if not value.name:
            value.name = tensors.claim(f"{value.node.name}_out" if value.node else "constant" if value.tensor else "in")
    return constants


def _own_outputs(edit: Editor, graph: Graph, names: list[str] | None) -> None:
    """Put an Identity before each output that is an input, a constant, an outer value or another output."""
    made = {value for node in graph.nodes for value in node.outputs}
    outputs = graph.outputs
    for index, value in enumerate(outputs):
        name = names[index] if names else ""
        if value in made:
            made.remove(value)
        elif not (names and value.name == name and value in graph.inputs):
            place = edit.at_end(graph, (name or value.name, "Identity"))
            outputs[index] = place.add_like(value, "Identity", value)
            outputs[index].items = value.items
    graph.exit.set_inputs(outputs)


class DimNames:
    """Spells dimensions so that equal names mean equal sizes, even where an input's name looks like arithmetic."""

    def __init__(self, model: Model) -> None:
        self._texts: dict[Dim, str] = {}
        self._symbols: dict[Symbol, str] = {}
        self._names = Names()
        for shape in model.input_dims.values():
            for dim in shape:
                if (symbol := as_symbol(dim)) and symbol.name and dim not in self._texts:
                    self._texts[dim] = self._symbols[symbol] = self._names.claim(symbol.name)

    def __call__(self, dim: Dim) -> int | str:
        resolved = resolve(dim)
        if not isinstance(resolved, Expr):
            return resolved
        if resolved not in self._texts:
            symbol = as_symbol(resolved)
            text = self._symbol(symbol) if symbol else spell(resolved, self._operand)
            if not symbol:
                text = self._names.claim(text if len(text) <= _LONGEST_EXPRESSION else "size")
            self._texts[resolved] = text
        return self._texts[resolved]

    def of_input(self, dim: Dim) -> int | str:
        """An input keeps the user's name for a size that was found to be a sum of others."""
        resolved = resolve(dim)
        keeps = isinstance(resolved, Expr) and not as_symbol(resolved) and dim in self._texts
        return self._texts[dim] if keeps else self(dim)

    def _symbol(self, symbol: Symbol) -> str:
        if symbol not in self._symbols:
            self._symbols[symbol] = self._names.claim(symbol.name or ("count" if symbol.origin == "data" else "size"))
        return self._symbols[symbol]

    def _operand(self, symbol: Symbol) -> str:
        name = self._symbol(symbol)
        return name if name.isidentifier() else repr(name)
