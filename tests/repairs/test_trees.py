import numpy as np
import onnx
import pytest

from tests.repairs.forms import check
from tests.support import model, normal

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
SAMPLES = np.where(normal(60, 3, seed=1) > 1.2, np.nan, normal(60, 3).round())


def forest(name, prefix, targets, outputs, shift=0.0, **attributes):
    """Three full trees of three levels, with whole numbers as thresholds, so that samples land on them."""
    random = np.random.default_rng(0)
    trees, numbers = np.divmod(np.arange(45), 15)
    leaves = numbers >= 7
    nodes = {
        "treeids": trees,
        "nodeids": numbers,
        "featureids": random.integers(0, 3, 45),
        "values": random.integers(-1, 2, 45).astype(float),
        "modes": np.where(leaves, "LEAF", random.choice(MODES, 45)),
        "truenodeids": np.where(leaves, 0, 2 * numbers + 1),
        "falsenodeids": np.where(leaves, 0, 2 * numbers + 2),
        "missing_value_tracks_true": random.integers(0, 2, 45),
    }
    votes = {"treeids": trees[leaves].repeat(targets), "nodeids": numbers[leaves].repeat(targets)}
    votes |= {"ids": np.tile(np.arange(targets), 24), "weights": random.random(24 * targets) / 3 + shift}
    for start, columns in (("nodes", nodes), (prefix, votes)):
        attributes |= {f"{start}_{key}": column.tolist() for key, column in columns.items()}
    proto = model(f"(float[m,3] x) => ({outputs}) {{ }}", 21, {"ai.onnx.ml": 3})
    results = [output.name for output in proto.graph.output]
    proto.graph.node.append(onnx.helper.make_node(name, ["x"], results, domain="ai.onnx.ml", **attributes))
    return proto


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_regressors(aggregate):
    options = {"n_targets": 2, "aggregate_function": aggregate, "base_values": [0.5, -1.0]}
    check("tree_ensemble", forest("TreeEnsembleRegressor", "target", 2, "float y", **options), x=SAMPLES)


@pytest.mark.parametrize(
    ("labels", "targets", "shift", "transform"),
    [
        ([3, 5, 8], 3, 0.0, "SOFTMAX"),
        ([0, 1], 1, 0.0, "NONE"),
        ([0, 1], 1, -0.15, "LOGISTIC"),
    ],
)
def test_classifiers(labels, targets, shift, transform):
    options = {"classlabels_int64s": labels, "post_transform": transform}
    proto = forest("TreeEnsembleClassifier", "class", targets, "int64 label, float y", shift, **options)
    check("tree_ensemble", proto, x=SAMPLES)
