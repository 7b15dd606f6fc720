"""Matrix products, normalisations, recurrent layers and attention."""

from trtready.graph import Node, Shape, dims, dtypes
from trtready.graph.dims import Dim
from trtready.shapes.registry import Out, Unknown, axis_of, broadcast_shapes, check_count, infers
from trtready.shapes.solver import ShapeError, Solver


@infers("MatMul MatMulInteger QLinearMatMul")
def matmul(node: Node, solver: Solver) -> Out:
    a, b = node[0].dims, node[3 if node.op == "QLinearMatMul" else 1].dims
    if not a or not b:
        raise ShapeError("multiplies a scalar")
    solver.equal(a[-1], b[-2 if len(b) > 1 else 0])
    batch = broadcast_shapes([a[:-2], b[:-2]], solver)
    return Out([*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())])


@infers("Gemm")
def gemm(node: Node, solver: Solver) -> Out:
    """From opset 29 on, the first operand may have any rank."""
    a, b = (value.shape for value in (node[0], node[1]))
    if a == () or (b is not None and len(b) != 2):
        raise ShapeError("needs two matrices")
    a = (*a[:-2], *a[:-3:-1]) if a and node.attrs.get("transA") else a
    b = b[::-1] if b and node.attrs.get("transB") else b
    if a and b:
        solver.equal(a[-1], b[0])
    return Out([*(a[:-1] if a else [Unknown(True)]), b[1] if b else Unknown(True)])


def einsum_labels(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """One label per axis of each operand and of the result. The axes of an ellipsis are "0", "1" and on."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    check_count(terms, len(ranks), "terms", "operands")
    widths = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    dots = [str(index) for index in range(max(widths))]

    def labels(term: str, width: int) -> list[str]:
        head, found, tail = term.partition("...")
        return [*head, *(dots[len(dots) - width :] if found else ()), *tail]

    operands = [labels(term, width) for term, width in zip(terms, widths, strict=True)]
    once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    return operands, labels(right, len(dots)) if arrow else [*dots, *once]


@infers("Einsum")
def einsum(node: Node, solver: Solver) -> Out:
    operands, result = einsum_labels(node.attrs["equation"], [value.rank for value in node])
    sizes: dict[str, Dim] = {}
    for labels, value in zip(operands, node, strict=True):
        check_count(labels, value.rank, "labels")
        for label, dim in zip(labels, value.dims, strict=True):
            sizes[label] = solver.broadcast(sizes.get(label, dim), dim)
    if missing := [label for label in result if label not in sizes]:
        raise ShapeError(f"has the label {missing[0]!r} in its result, and in no operand")
    return Out([sizes[label] for label in result])


@infers("Det")
def determinant(node: Node, solver: Solver) -> Out:
    *batch, rows, columns = node[0].dims
    solver.equal(rows, columns)
    return Out(batch)


@infers("BatchNormalization InstanceNormalization")
def channel_norm(node: Node, solver: Solver) -> list[Out]:
    x, scale = node[0], node[1]
    if x.rank > 1 and scale.shape is not None and scale.rank == 1:
        solver.equal(x.dims[1], scale.dims[0])
    return [Out(x.dims), *[Out(scale.shape, node[-1].dtype)] * 4]


@infers("LayerNormalization RMSNormalization")
def layer_norm(node: Node, solver: Solver) -> list[Out]:
    x, scale = node[0], node[1]
    axis = axis_of(node.attrs.get("axis", -1), x.rank)
    if scale.shape is not None and 0 < scale.rank <= x.rank and dims.differ(scale.dims[-1], 1):
        solver.equal(x.dims[-1], scale.dims[-1])
    statistic = Out([*x.dims[:axis], *[1] * (x.rank - axis)], node.attrs.get("stash_type", dtypes.FLOAT))
    return [Out(x.dims), statistic, statistic]


@infers("RNN GRU LSTM")
def recurrent(node: Node, solver: Solver) -> list[Out]:
    batch_first = node.attrs.get("layout", 0)
    first, second, features = node[0].dims
    steps, batch = (second, first) if batch_first else (first, second)
    directions, _, hidden = node[2].dims
    solver.equal(features, node[1].dims[2])
    state: Shape = (batch, directions, hidden) if batch_first else (directions, batch, hidden)
    for initial in (node.optional(5), node.optional(6)):
        if initial is not None and initial.shape is not None:
            state = tuple(solver.equal(a, b) for a, b in zip(state, initial.dims, strict=True))
    whole = (batch, steps, directions, hidden) if batch_first else (steps, directions, batch, hidden)
    return [Out(whole), Out(state), Out(state)]


@infers("Attention")
def attention(node: Node, solver: Solver) -> list[Out]:
    def heads(shape: Shape, attribute: str) -> Shape:
        if len(shape) == 4:
            return shape
        if attribute not in node.attrs:
            raise ShapeError(f"has an operand of three axes, and lacks its attribute {attribute!r}")
        return shape[0], node.attrs[attribute], shape[1], shape[2] // node.attrs[attribute]

    batch, query_heads, queries, _ = heads(node[0].dims, "q_num_heads")
    key, value = heads(node[1].dims, "kv_num_heads"), heads(node[2].dims, "kv_num_heads")
    past = node.optional(4)
    for other in (key, value):
        solver.join_namesakes(batch, other[0])
    if node.attrs.get("is_causal") and not past:  # Each query is lined up with a key.
        solver.join_namesakes(queries, key[2])
    total = solver.equal(key[2], value[2]) + (past.dims[2] if past else 0)
    return [
        Out([batch, query_heads, queries, value[3]] if node[0].rank == 4 else [batch, queries, query_heads * value[3]]),
        Out([*key[:2], total, key[3]]),
        Out([*value[:2], total, value[3]], node[2].dtype),
        Out([batch, query_heads, queries, total]),
    ]


@infers("ai.onnx.preview::FlexAttention")
def flex_attention(node: Node, solver: Solver) -> Out:
    return Out([*node[0].dims[:-1], node[2].dims[-1]])


@infers("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(node: Node, solver: Solver) -> list[Out]:
    return [Out(node[1].shape if node.attrs.get("reduction") == "none" else ()), Out(node[0].shape)]
