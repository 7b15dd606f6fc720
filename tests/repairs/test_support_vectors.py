import numpy as np
import onnx
import pytest

import trtready
from tests.repairs.forms import check
from tests.repairs.positions import POSITIONS, placed
from tests.support import model, normal, prepared, write

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def numbers(count, seed):
    return normal(count, seed=seed).tolist()


def classifier(classes, kind="float", **attributes):
    text = f"({kind}[m,3] x) => (int64[m] label, float scores) {{ label, scores = ai.onnx.ml.SVMClassifier(x) }}"
    proto = model(text, 21, {"ai.onnx.ml": 1})
    counts, pairs = [2 + index % 2 for index in range(classes)], classes * (classes - 1) // 2
    given = {
        "classlabels_ints": list(range(10, 10 + classes)),
        "kernel_type": "RBF",
        "kernel_params": [0.4, 0.7, 3.0],
        "vectors_per_class": counts,
        "support_vectors": numbers(3 * sum(counts), 1),
        "coefficients": numbers((classes - 1) * sum(counts), 2),
        "rho": (normal(pairs, seed=3) / 4).tolist(),
    }
    if attributes.pop("probabilities", False):
        given |= {"prob_a": (-1 - np.abs(normal(pairs))).tolist(), "prob_b": numbers(pairs, 4)}
    chosen = {name: value for name, value in (given | attributes).items() if value is not None}
    proto.graph.node[0].attribute.extend(onnx.helper.make_attribute(*pair) for pair in chosen.items())
    return proto


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("classes", [2, 4])
def test_kernels_and_votes(kernel, classes):
    check("support_vector_classifier", classifier(classes, kernel_type=kernel), m=60, atol=1e-4)


@pytest.mark.parametrize("transform", TRANSFORMS[1:])
@pytest.mark.parametrize("classes", [2, 3])
def test_transforms(transform, classes):
    check("support_vector_classifier", classifier(classes, post_transform=transform))


@pytest.mark.parametrize(
    ("classes", "transform"), [(2, "NONE"), (3, "NONE"), (7, "NONE"), (3, "SOFTMAX"), (4, "PROBIT")]
)
def test_probabilities(classes, transform):
    proto = classifier(classes, probabilities=True, post_transform=transform)
    check("support_vector_classifier", proto, atol=1e-3 if transform == "PROBIT" else 1e-5)


@pytest.mark.parametrize(("classes", "positive"), [(2, False), (2, True), (3, False)])
@pytest.mark.parametrize("transform", TRANSFORMS[:2])
def test_without_support_vectors(classes, positive, transform):
    weights = normal(3 * classes)
    linear = {"vectors_per_class": None, "support_vectors": None, "post_transform": transform}
    proto = classifier(classes, coefficients=(np.abs(weights) if positive else weights).tolist(), **linear)
    check("support_vector_classifier", proto, m=40)


def test_whole_numbers_as_features():
    check("support_vector_classifier", classifier(3, "int64"), m=2, x=[[1, 0, -1], [0, 2, 1]])


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"classlabels_ints": None, "classlabels_strings": ["a", "b"]}, "strings"),
        ({"post_transform": "PROBIT"}, "PROBIT"),
        ({"rho": [0.0, 1.0]}, "a rho for each pair"),
        ({"prob_a": [1.0]}, "prob_b"),
        ({"kernel_type": "CUBIC"}, "CUBIC"),
    ],
)
def test_what_is_declined(attributes, reason):
    assert any(reason in blocker.reason for blocker in prepared(classifier(2, **attributes)).work.blockers)


@pytest.mark.parametrize("transform", ["LOGISTIC", "PROBIT"])
def test_a_regressor_ignores_its_transform(transform):
    attributes = f'coefficients=[1.0, -2.0, 0.5], rho=[0.25], post_transform="{transform}"'
    attributes += ", kernel_params=[0.0, 0.0, 0.0]"
    text = f"(float[m,3] x) => (float y) {{ y = ai.onnx.ml.SVMRegressor<{attributes}>(x) }}"
    check("support_vector_regressor", model(text, 21, {"ai.onnx.ml": 1}))


@pytest.mark.parametrize("position", POSITIONS[1:])
def test_positions(position, tmp_path):
    source = write(placed(classifier(3, probabilities=True), position))
    assert trtready.prepare(source, output=tmp_path / "out", target="rtx", benchmark=False).status == "ready"
