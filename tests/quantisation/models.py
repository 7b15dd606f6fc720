"""Small models and samples for the tests of quantisation."""

import numpy as np

from tests.support import model, normal, run


def weight(*shape, seed=0):
    """Weights of [input, output], or of a convolution, that keep a signal's size."""
    inputs = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return normal(*shape, seed=seed) / np.float32(np.sqrt(inputs))


def layers(count=3, width=64, batch="n", last="y = Identity(h{count})", output="float[{batch},t,{width}] y", **more):
    """A stack of products with biases over [batch, t, width]."""
    body = "".join(
        f"p{i} = MatMul(h{i}, w{i}) \n s{i} = Add(p{i}, b{i}) \n h{i + 1} = Tanh(s{i}) \n" for i in range(count)
    )
    weights = {f"w{i}": weight(width, width, seed=i) for i in range(count)}
    weights |= {f"b{i}": normal(width, seed=i) / 10 for i in range(count)}
    names = {"count": count, "batch": batch, "width": width}
    text = f"(float[{batch},t,{width}] h0) => ({output.format(**names)}) {{ {body} {last.format(**names)} }}"
    return named(model(text, **weights | more))


def named(proto):
    """Give each node its first output's name."""
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


def rows(count=32, width=64, length=12, seed=0):
    return {"h0": normal(count, length, width, seed=seed)}


def convolutions():
    text = """(float[n,8,16,16] x) => (float[n,10] logits) {
        a = Conv<pads=[1,1,1,1]>(x, w0, b0) \n b = Relu(a)
        c = Conv<pads=[1,1,1,1], group=32>(b, w1) \n d = Relu(c)
        e = Conv<strides=[2,2]>(d, w2) \n f = Relu(e)
        g = GlobalAveragePool(f) \n h = Flatten(g) \n logits = Gemm<transB=1>(h, w3) }"""
    weights = {"w0": weight(32, 8, 3, 3), "w1": weight(32, 1, 3, 3), "w2": weight(32, 32, 1, 1)}
    return named(model(text, **weights, b0=normal(32), w3=normal(10, 32)))


def pictures(count=32, seed=0):
    return {"x": normal(count, 8, 16, 16, seed=seed) + normal(count, 8, 1, 1, seed=seed)}


def attention(product="p = MatMul(h0, w) \n qkv = Add(p, b)", softmax="shares = Softmax(scaled)", width=128):
    """One product makes the query, key and value."""
    heads = "".join(f"{n}1 = Reshape({n}0, heads) \n {n} = Transpose<perm=[0,2,1,3]>({n}1) \n" for n in "qkv")
    text = f"""(float[n,t,{width}] h0) => (float[n,t,{width}] y) {{
        {product} \n q0, k0, v0 = Split<axis=2, num_outputs=3>(qkv) \n {heads}
        turned = Transpose<perm=[0,1,3,2]>(k) \n scores = MatMul(q, turned) \n scaled = Mul(scores, eighth)
        {softmax} \n mixed = MatMul(shares, v)
        back = Transpose<perm=[0,2,1,3]>(mixed) \n joined = Reshape(back, flat) \n y = MatMul(joined, out) }}"""
    shapes = {"heads": np.array([0, 0, 2, width // 2]), "flat": np.array([0, 0, width]), "eighth": np.float32(0.125)}
    shapes["last"] = np.array([-1])
    return named(model(text, w=weight(width, 3 * width), b=normal(3 * width), out=weight(width, width), **shapes))


def error_of(folder, proto, feed):
    """Return the relative RMS error of the delivered model's first output, by ONNX Runtime alone."""
    got, want = run(folder / "model.onnx", feed)[0], run(proto, feed)[0]
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))
