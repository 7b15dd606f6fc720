"""The classical machine-learning operators. Numbers are eighths, so that sums tie on both sides or on neither."""

import itertools

import numpy as np

from ..draft import generator
from ..values import between, eighths, normal, one_of

_TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
_MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
_FEATURES = one_of(-1, 0, 0.5, 1, 2, np.nan)


def _classical(g, op, *operands, version=3, **attributes):
    g.domains["ai.onnx.ml"] = version
    return g.node(f"ai.onnx.ml::{op}", *operands, **attributes)


def _numbers(g, count, low=-16):
    return [g.int(low, 16) / 8 for _ in range(count)]


@generator
def preparation(g):
    width, dtype = g.int(1, 4), g.pick(["float32", "float32", "int64"])
    shape = g.pick([[g.size(), width], [g.size(), width], [width]])
    x = g.input(dtype, shape)
    match op := g.pick("ArrayFeatureExtractor Binarizer FeatureVectorizer Imputer Normalizer OneHotEncoder Scaler"):
        case "ArrayFeatureExtractor":
            return _classical(g, op, x, g.indices(g.shape(0, 2), width, negative=False))
        case "Binarizer":
            return _classical(g, op, x, threshold=g.maybe(g.pick([1.0, -0.5])))
        case "FeatureVectorizer":
            return _classical(g, op, x, g.input(dtype, shape), inputdimensions=g.ints(2, 1, 5))
        case "Imputer" if dtype == "float32":
            values, missing = _numbers(g, g.pick([1, width])), g.pick([np.nan, 0.0, 2.0])
            return _classical(
                g, op, g.input(dtype, shape, _FEATURES), imputed_value_floats=values, replaced_value_float=missing
            )
        case "Imputer":
            return _classical(g, op, x, imputed_value_int64s=g.ints(g.pick([1, width]), 7, 9), replaced_value_int64=1)
        case "Normalizer":
            return _classical(g, op, x, norm=g.pick("MAX L1 L2"))
        case "OneHotEncoder":
            return _classical(g, op, x, cats_int64s=g.random.sample(range(-3, 4), 3))
    count = g.pick([1, width])
    return _classical(g, op, x, offset=_numbers(g, count), scale=_numbers(g, count))


@generator
def label_encoder(g):
    count, attributes, types = g.int(1, 6), {}, []
    for side in ("keys", "values"):
        types.append(g.pick("int64 float"))
        numbers = g.random.sample(range(-4, 5), count)
        attributes[f"{side}_{types[-1]}s"] = numbers if types[-1] == "int64" else list(map(float, numbers))
    attributes[f"default_{types[1]}"] = g.maybe(9 if types[1] == "int64" else 9.5)
    x = g.input("int64" if types[0] == "int64" else "float32", g.shape(1, 2), one_of(*range(-5, 6)))
    return _classical(g, "LabelEncoder", x, version=g.int(2, 4), **attributes)


@generator
def linear_model(g):
    width, rows = g.int(1, 4), g.int(1, 4)
    x = g.input(g.pick(["float32", "float32", "int64"]), [g.size(), width], eighths)
    attributes = {"coefficients": _numbers(g, rows * width), "intercepts": _numbers(g, rows)}
    attributes["post_transform"] = g.maybe(g.pick(_TRANSFORMS))
    if g.chance():
        return _classical(g, "LinearRegressor", x, targets=rows, **attributes)
    labels = g.random.sample(range(9), max(rows, 2))
    return _classical(g, "LinearClassifier", x, classlabels_ints=labels, outputs=2, **attributes)


def _kernel(g):
    kind = g.pick("LINEAR POLY RBF SIGMOID")
    return {"kernel_type": kind, "kernel_params": [0.25, g.pick([0.0, 0.5]), float(g.int(1, 3))]}


@generator
def support_vector_regressor(g):
    width, count = g.int(1, 4), g.int(0, 3)
    attributes = {"coefficients": _numbers(g, count or width), "rho": [0.3], "one_class": g.flag(), **_kernel(g)}
    attributes |= {"n_supports": count, "support_vectors": _numbers(g, count * width)}
    x = g.input("float32", [g.size(), width], normal(1))
    return _classical(g, "SVMRegressor", x, post_transform=g.maybe(g.pick(_TRANSFORMS)), **attributes)


@generator
def support_vector_classifier(g):
    width, classes = g.int(1, 3), g.int(2, 4)
    attributes = {
        "classlabels_ints": g.random.sample(range(9), classes),
        "post_transform": g.maybe(g.pick(_TRANSFORMS)),
    }
    if g.chance(0.25):
        attributes |= {"coefficients": _numbers(g, classes * width), "rho": [0.3]}
    else:
        each, pairs = g.ints(classes, 1, 2), classes * (classes - 1) // 2
        attributes |= {"vectors_per_class": each, "support_vectors": _numbers(g, sum(each) * width), **_kernel(g)}
        attributes["coefficients"] = _numbers(g, (classes - 1) * sum(each), g.pick([0, -16]))
        attributes["rho"] = [number + 0.03 for number in _numbers(g, pairs)]
        if g.chance(0.4):
            attributes |= {"prob_a": _numbers(g, pairs), "prob_b": _numbers(g, pairs)}
    return _classical(g, "SVMClassifier", g.input("float32", [g.size(), width], normal(1)), outputs=2, **attributes)


def _forest(g, width):
    """Return the columns of the nodes of a few trees, and each leaf as its tree and its number."""
    rows, leaves = [], []

    def grow(tree, first, depth):
        row = {"treeids": tree, "nodeids": len(rows) - first, "featureids": g.int(0, width - 1), "modes": "LEAF"}
        row |= {"values": float(g.pick([-1, 0, 0.5, 1])), "missing_value_tracks_true": g.int(0, 1)}
        row |= {"truenodeids": 0, "falsenodeids": 0}
        rows.append(row)
        if depth and (len(rows) == first + 1 or g.chance(0.7)):
            row["modes"] = g.pick(_MODES)
            row["truenodeids"], row["falsenodeids"] = grow(tree, first, depth - 1), grow(tree, first, depth - 1)
        else:
            leaves.append((tree, row["nodeids"]))
        return row["nodeids"]

    for tree in range(g.int(1, 3)):
        grow(tree, len(rows), g.int(0, 3))
    return {f"nodes_{key}": [row[key] for row in rows] for key in rows[0]}, leaves


@generator
def trees(g):
    width, classifies = g.int(1, 3), g.chance(0.6)
    (attributes, leaves), count = _forest(g, width), g.int(1 + classifies, 4)
    voted = g.pick([range(count), range(count), [0], [count - 1]])
    votes = [(*leaf, target) for leaf in leaves for target in g.random.sample(voted, g.pick([1, len(voted)]))]
    prefix = "class" if classifies else "target"
    for name, column in zip(("treeids", "nodeids", "ids"), zip(*votes, strict=True), strict=True):
        attributes[f"{prefix}_{name}"] = list(column)
    attributes[f"{prefix}_weights"] = _numbers(g, len(votes), g.pick([0, -16]))
    attributes |= {"base_values": g.maybe(_numbers(g, count), 0.4), "post_transform": g.maybe(g.pick(_TRANSFORMS))}
    x = g.input(g.pick(["float32", "float32", "float64"]), [g.size(), width], _FEATURES)
    if not classifies:
        aggregate = g.maybe(g.pick("SUM AVERAGE MIN MAX"))
        return _classical(g, "TreeEnsembleRegressor", x, n_targets=count, aggregate_function=aggregate, **attributes)
    labels = g.random.sample(range(9), count)
    return _classical(g, "TreeEnsembleClassifier", x, classlabels_int64s=labels, outputs=2, **attributes)


@generator
def n_grams(g):
    g.opsets(9)
    singles = g.random.sample(range(4), g.int(0, 3))
    pairs = g.random.sample([(a, b) for a in range(4) for b in range(4)], g.int(1, 5))
    count, shortest = len(singles) + len(pairs), g.int(1, 2)
    return g.TfIdfVectorizer(
        g.input(g.pick(["int64", "int32"]), g.shape(1, 2, high=6), between(0, 4)),
        pool_int64s=singles + [token for pair in pairs for token in pair],
        ngram_counts=[0, len(singles)],
        ngram_indexes=g.random.sample(range(count), count),
        min_gram_length=shortest,
        max_gram_length=g.int(shortest, 2),
        max_skip_count=g.int(0, 2),
        mode=g.pick("TF IDF TFIDF"),
        weights=g.maybe(_numbers(g, count)),
    )


@generator
def indexed_trees(g):
    """The newer form. Each tree is a chain, in which one side of every node is a leaf."""
    width, targets, dtype = g.int(1, 3), g.int(1, 3), g.pick(["float32", "float64"])
    roots, rows, members, leaves = [], [], [], itertools.count()
    for _ in range(g.int(1, 3)):
        roots.append(len(rows))
        for remaining in reversed(range(g.int(1, 3))):
            sides = [(next(leaves), 1), (len(rows) + 1, 0) if remaining else (next(leaves), 1)][:: g.pick([1, -1])]
            rows.append((*sides[0], *sides[1], g.int(0, width - 1), g.int(0, 1), g.int(0, 6)))
            members += [*g.random.sample([-1, 0, 1, 2], g.int(1, 3)), np.nan] * (rows[-1][-1] == 6)
    columns = "truenodeids trueleafs falsenodeids falseleafs featureids missing_value_tracks_true modes"
    attributes = {
        f"nodes_{name}": list(column) for name, column in zip(columns.split(), zip(*rows, strict=True), strict=True)
    }
    count = next(leaves)
    attributes |= {
        "nodes_modes": np.uint8(attributes["nodes_modes"]),
        "nodes_splits": np.array([g.pick([-1, 0, 0.5, 1]) for _ in rows], dtype),
        "membership_values": np.array(members, dtype) if members else None,
        "leaf_targetids": g.ints(count, 0, targets - 1),
        "leaf_weights": np.array(_numbers(g, count), dtype),
        "aggregate_function": g.maybe(g.int(0, 3)),
        "tree_roots": roots,
        "n_targets": targets,
    }
    # ONNX Runtime cuts the fraction off a feature before it looks for it in a set.
    x = g.input(dtype, [g.size(), width], one_of(-1, 0, 1, 2, np.nan) if members else _FEATURES)
    transform = g.int(0, 3)
    swapped = {1: 2, 2: 1}.get(transform, transform)  # ONNX Runtime mistakes SOFTMAX for LOGISTIC, and the reverse.
    g.twin = _classical(g, "TreeEnsemble", x, version=5, post_transform=swapped, **attributes)
    return _classical(g, "TreeEnsemble", x, version=5, post_transform=transform, **attributes)


@generator
def map_output(g):
    g.twin = g.Softmax(g.input("float32", [g.size(), 3]))
    g.spoil = lambda model: model.graph.output[0].ClearField("type")
    return _classical(g, "ZipMap", g.twin, classlabels_int64s=[4, 2, 7])
