from tests.support import folded, model, normal
from trtready.precision import layout

ATTENTION = """(float[2,8,16] x) => (float[2,8,16] y) { [project] q = MatMul(x, w) \n k = Transpose<perm=[0,2,1]>(x)
    [scores] s = MatMul(q, k) \n [scale] t = Mul(s, half) \n [softmax] p = Softmax(t) \n [mix] o = MatMul(p, x)
    [out] y = MatMul(o, w) }"""


def test_an_attention_is_kept_in_one_type():
    nodes = folded(model(ATTENTION, w=normal(16, 16), half=normal())).work.model.graph.nodes
    softmax = next(node for node in nodes if node.op == "Softmax")
    kept = {node.name for node in layout.settled(layout.patterns(nodes), {softmax: "it was asked for"})}
    assert {"scores", "scale", "softmax", "mix"} <= kept
    assert not {"project", "out"} & kept
