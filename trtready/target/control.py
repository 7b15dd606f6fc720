"""If, Loop and Scan in forms that TensorRT cannot build, and sequences and optionals."""

from trtready.graph import Graph, Node, Value, dims
from trtready.graph.control import branches, runs_to_the_end, scan_outputs, states, trip_count
from trtready.graph.data_sizes import makes_data_size
from trtready.graph.walk import downstream, reads
from trtready.target.limit import limit

_CONTAINER_OPS = """
    ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence
"""
_LOOPS = ("Loop", "Scan")
_FIX = "If the count of passes is an input's size, fix that with --dim, and the loop can be unrolled."


@limit(_CONTAINER_OPS, hint="Export the list as one stacked tensor, or fix its length with --dim.")
def container(node: Node) -> bool:
    """TensorRT has no sequences or optionals."""
    return True


@limit("If", hint="Make the branches agree in the export. If an input's size decides between them, fix it with --dim.")
def branch_ranks(node: Node) -> bool:
    """The branches of this If give tensors of different ranks, and a tensor of an engine has one rank."""
    pairs = zip(*(graph.outputs for graph in branches(node)), strict=True)
    return any(a.shape is not None and b.shape is not None and a.rank != b.rank for a, b in pairs)


@limit("Squeeze", hint="Give the Squeeze its axes in the export.")
def changing_rank(node: Node) -> bool:
    """This Squeeze has no axes, so its rank changes with a dynamic size, and a tensor of an engine has one rank."""
    given = node.optional(1)
    return (given is None or given.sizes == (0,)) and node[0].shape is not None and node.output.shape is None


@limit("If", hint="Move that step out of the branch in the export.")
def data_size_in_branch(node: Node) -> bool:
    """Inside a branch, TensorRT cannot build a size that depends on the data."""
    return any(map(has_data_size, branches(node)))


def has_data_size(branch: Graph) -> bool:
    return any(makes_data_size(node) or (node.op == "TopK" and node[1].from_data) for node in branch.nodes)


@limit("If", only="rtx", hint="Pad the branches' results to one shape in the export.")
def partly_equal_shapes(node: Node) -> bool:
    """TensorRT for RTX fails on an If whose results differ along one axis and share a dynamic size along another."""
    return any(map(is_partly_equal, *(graph.outputs for graph in branches(node))))


def is_partly_equal(a: Value, b: Value) -> bool:
    if a.shape is None or b.shape is None or a.rank != b.rank or a.shape == b.shape:
        return False
    return any(x == y and not isinstance(x, int) for x, y in zip(a.shape, b.shape, strict=True))


@limit("If", only="rtx", hint="Write the inner choice with Where in the export.")
def nested_control(node: Node) -> bool:
    """TensorRT for RTX fails on an If that holds another with dynamic results, or Loops that feed each other."""
    for graph in branches(node):
        if any(value.sizes is None for inner in graph.nodes if inner.op == "If" for value in inner.outputs):
            return True
        loops = [inner for inner in graph.nodes if inner.op in _LOOPS]
        later = downstream(graph, (value for loop in loops for value in loop.outputs)) if loops[1:] else set()
        if any(not later.isdisjoint(loop.attrs["body"].captured()) for loop in loops):
            return True
    return False


@limit("If Loop Scan", only="rtx", hint="Put any operator between the two in the export.")
def loop_reads_loop(node: Node) -> bool:
    """TensorRT for RTX fails on a Loop whose body reads the result of an earlier Loop or If."""
    return bool(results_of_loops(node))


def results_of_loops(node: Node) -> list[Value]:
    """The outputs of earlier loops and Ifs that are read in this loop's body, or in loops within this If."""
    if node.op == "If" and not any(inner.op in _LOOPS for graph in node.subgraphs for inner in graph.walk()):
        return []
    return [value for graph in node.subgraphs for value in graph.captured() if value.made_by("If", *_LOOPS)]


@limit("Loop", hint=_FIX)
def container_in_loop(node: Node) -> bool:
    """This Loop works on a sequence or an optional, which TensorRT does not have."""
    return any(value.container for value in reads(node))


@limit("Loop", hint=_FIX)
def changing_shapes(node: Node) -> bool:
    """A shape in this Loop changes from pass to pass, which TensorRT does not allow."""
    changes = _sized_by_pass(node.attrs["body"]) or any(_changes(*state) for state in states(node))
    return changes and not container_in_loop.test(node)


def _sized_by_pass(body: Graph) -> bool:
    varying = downstream(body, body.inputs)
    return any(node.output in varying and (makes_data_size(node) or _grows_or_not(node)) for node in body.nodes)


def _grows_or_not(node: Node) -> bool:
    pairs = zip(*(graph.outputs for graph in branches(node)), strict=True) if node.op == "If" else ()
    return any(dims.differ(x, y) for a, b in pairs for x, y in zip(a.shape or (), b.shape or (), strict=False))


def _changes(initial: Value, before: Value, after: Value) -> bool:
    """Two sizes that merely have different names may well be equal, and the builder has the last word on those."""
    if initial.shape is None or before.shape is None or after.shape is None:
        return initial.shape is not None and before.shape is None
    for first, old, new in zip(*(map(dims.resolve, value.dims) for value in (initial, before, after)), strict=True):
        if old == new or first == new:
            continue
        atom = new.atom if isinstance(new, dims.Expr) else None
        if atom is not None and atom.kind == "broadcast":
            if first == 1:
                return True
        elif (
            dims.differ(first, new)
            or dims.as_symbol(old) in dims.symbols_of(new)
            or (isinstance(first, int) and not dims.from_data(new))
        ):
            return True
    return False


@limit("Loop", silent=True, hint="Give the loop a fixed count of passes in the export.")
def early_exit(node: Node) -> bool:
    """This Loop stacks a result on each pass and may stop early, but TensorRT gives the stack its full length."""
    stacks = bool(scan_outputs(node)) and not runs_to_the_end(node)
    return stacks and not _has_other_trouble(node)


def _has_other_trouble(node: Node) -> bool:
    return container_in_loop.test(node) or changing_shapes.test(node)


@limit("Loop", silent=True, hint="Give the loop a trip count and a condition in the export.")
def omitted_operand(node: Node) -> bool:
    """TensorRT gives a Loop's body no index without a trip count, and ignores its condition without a first one."""
    index, going = node.attrs["body"].inputs[:2]
    if node.optional(1) is None and (going.consumers() or not runs_to_the_end(node)):
        return True
    return bool(index.consumers()) and (trip_count(node) is None or index.rank > 0)


@limit("Scan", hint="Export a Loop instead.")
def unusual_scan(node: Node) -> bool:
    """TensorRT's Scan needs some state, axes that count from the front, and shapes that stay the same."""
    inputs, body = list(node), node.attrs["body"]
    carried = len(inputs) - node.attrs["num_scan_inputs"]
    axes = (*node.attrs.get("scan_input_axes", ()), *node.attrs.get("scan_output_axes", ()))
    if not carried or min(axes, default=0) < 0 or any(value.container for value in reads(node)):
        return True
    return _sized_by_pass(body) or any(map(_changes, inputs[:carried], body.inputs, body.outputs))
