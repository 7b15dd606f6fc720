import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import dense, model
from trtready.errors import InputError
from trtready.graph.files import Source, open_model
from trtready.graph.load import load


def sparse(name, mebibytes):
    values, indices = numpy_helper.from_array(np.float32([1]), name), numpy_helper.from_array(np.int64([0]))
    return helper.make_sparse_tensor(values, indices, [mebibytes << 18])


def with_sparse_weights(count):
    proto = dense()
    proto.graph.sparse_initializer.extend(sparse(f"sparse{index}", 800) for index in range(count))
    return proto


def with_calls(count):
    calls = " ".join(f"y{index} = local.f()" for index in range(count))
    proto = model(f"() => (float[] y0) {{ {calls} }}", domains={"local": 1})
    constant = helper.make_node("Constant", [], ["y"], sparse_value=sparse("k", 800))
    proto.functions.append(helper.make_function("local", "f", [], ["y"], [constant], proto.opset_import))
    return proto


@pytest.mark.parametrize("make", [with_sparse_weights, with_calls])
def test_the_limit_on_sparse_weights_is_for_the_whole_model(make):
    assert load(Source(make(2), None)).output_names
    with pytest.raises(InputError, match="2 GiB"):
        load(Source(make(3), None))


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
def test_a_model_in_a_text_format_is_named_as_such(tmp_path, suffix):
    onnx.save(dense(), tmp_path / f"model{suffix}")
    with pytest.raises(InputError, match="ONNX in a text format"):
        open_model(tmp_path / f"model{suffix}")
