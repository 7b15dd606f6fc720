import numpy as np
import pytest

import trtready
from tests.repairs.forms import check, integers
from tests.support import model, prepared, run, write

ML = {"ai.onnx.ml": 3}
LINEAR = "coefficients=[1.0, -2.0, 0.5, 0.3, 0.1, -1.0], intercepts=[0.1, 0.2]"
CLASSIFIER = f'ai.onnx.ml.LinearClassifier<{LINEAR}, classlabels_ints=[4, 9], post_transform="SOFTMAX">(x)'


def classical(node, inputs="float[m,3] x", output="float"):
    return model(f"({inputs}) => ({output} y) {{ y = ai.onnx.ml.{node} }}", 21, ML, columns=[2, 0])


@pytest.mark.parametrize(
    "node",
    [
        "Scaler<offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 1.0]>(x)",
        'Normalizer<norm="L1">(x)',
        'Normalizer<norm="MAX">(x)',
        "Binarizer<threshold=0.5>(x)",
        "ArrayFeatureExtractor(x, columns)",
        "FeatureVectorizer<inputdimensions=[3, 4]>(x, x)",
        "Imputer<imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=2.0>(x)",
        "OneHotEncoder<cats_int64s=[2, 0, 5]>(x)",
    ],
)
def test_feature_preparation(node):
    check("feature_preparation", classical(node), x=[[2, 0, -1], [5, 2, 0.75], [0, 0, 0]])


def test_numeric_labels():
    pairs = "keys_int64s=[9, -4, 5000000000, 2, 7], values_floats=[1.0, 2.0, 3.0, 4.0, 5.0]"
    node = f"LabelEncoder<{pairs}, default_float=-1.0>(x)"
    check("numeric_labels", classical(node, "int64[m] x"), x=[2, 3, 5000000000, -4, -9, 9, 7, 2**40])


def test_strings_block():
    proto = classical('LabelEncoder<keys_strings=["a"], values_int64s=[1]>(x)', "string[2] x", "int64")
    assert any("strings" in blocker.reason for blocker in prepared(proto).work.blockers)


def test_linear_models():
    check("linear_model", classical(f"LinearRegressor<{LINEAR}, targets=2>(x)"))
    check("linear_model", model(f"(float[m,3] x) => (int64 label, float y) {{ label, y = {CLASSIFIER} }}", 21, ML))


def test_a_map_output_becomes_a_table():
    plain = model(f"(float[m,3] x) => (float y) {{ label, y = {CLASSIFIER} }}", 21, ML)
    body = f"label, p = {CLASSIFIER} y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 9]>(p)"
    check(
        "map_output",
        model(f"(float[m,3] x) => (seq(map(int64, float)) y) {{ {body} }}", 21, ML),
        lambda x: run(plain, {"x": x}),
    )


def test_a_map_output_passes_the_repair_check(tmp_path):
    body = f"label, p = {CLASSIFIER} y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 9]>(p)"
    source = write(model(f"(float[m,3] x) => (int64[m] label, seq(map(int64, float)) y) {{ {body} }}", 21, ML))
    assert trtready.prepare(source, output=tmp_path / "out", target="rtx", build=False).status == "prepared"


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vectors(kernel):
    vectors = "n_supports=2, support_vectors=[1.0, 0.0, -1.0, 0.5, 0.2, 0.1], coefficients=[0.7, -0.4], rho=[0.3]"
    check(
        "support_vector_regressor",
        classical(f'SVMRegressor<{vectors}, kernel_type="{kernel}", kernel_params=[0.5, 1.0, 2.0]>(x)'),
    )


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams(mode):
    pool = "pool_int64s=[2, 3, 1, 2, 2, 2, 3, 0, 1, 2, 3], ngram_counts=[0, 2, 8], ngram_indexes=[0, 1, 2, 3, 4, 5]"
    options = (
        f'mode="{mode}", min_gram_length=1, max_gram_length=3, max_skip_count=1, weights={np.arange(1.0, 7).tolist()}'
    )
    check(
        "n_gram_counts",
        f"(int64[3,m] x) => (float y) {{ y = TfIdfVectorizer<{pool}, {options}>(x) }}",
        x=integers(0, 4, 3, 30),
    )
