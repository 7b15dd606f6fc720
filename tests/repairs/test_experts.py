import numpy as np
import pytest

import trtready
from tests.repairs.forms import MICROSOFT, check, integers
from tests.repairs.positions import POSITIONS, check_at
from tests.support import model, normal, prepared, run, write

EXPERTS, HIDDEN, INNER = 4, 32, 64
SWIGLU = 'activation_type="swiglu", swiglu_fusion=1'
GATED = f"{SWIGLU}, activation_alpha=1.702, activation_beta=1.0, swiglu_limit=0.75"


def experts(name, attributes, operands, kind="float", tokens="m", **weights):
    text = f"""({kind}[{tokens},{HIDDEN}] x) => ({kind} y) {{ f = Flatten<axis=-1>(x) \n r = MatMul(f, router) \n
        g = Sigmoid(r) \n y = com.microsoft.{name}<{attributes}>(x, r, {operands}) }}"""
    weights["router"] = normal(HIDDEN, EXPERTS) / 4
    dtype = np.float16 if kind == "float16" else np.float32
    typed = {key: array.astype(dtype) if array.dtype.kind == "f" else array for key, array in weights.items()}
    return model(text, 21, MICROSOFT, **typed)


def dense(attributes):
    width = INNER * (2 if "fusion" in attributes else 1)
    return {
        "w1": normal(EXPERTS, width, HIDDEN) / 6,
        "b1": normal(EXPERTS, width),
        "w2": normal(EXPERTS, HIDDEN, INNER, seed=1) / 8,
        "b2": normal(EXPERTS, HIDDEN),
    }


@pytest.mark.parametrize(
    "attributes", [*(f'activation_type="{name}"' for name in ("relu", "gelu", "silu", "identity")), SWIGLU, GATED]
)
@pytest.mark.parametrize("routing", ["k=1", "k=2, normalize_routing_weights=1", "k=3"])
def test_activations_and_routing(attributes, routing):
    check("mixture_of_experts", experts("MoE", f"{attributes}, {routing}", "w1, b1, w2, b2", **dense(attributes)))


def test_a_batch_in_half_precision_without_biases():
    proto = experts("MoE", f"{SWIGLU}, k=2", "w1, , w2", "float16", "n,m", **dense(SWIGLU))
    check("mixture_of_experts", proto, rtol=1e-2, atol=1e-2)


def test_equal_scores():
    proto = experts("MoE", 'k=2, activation_type="relu"', "w1, b1, w2, b2", **dense(""))
    check("mixture_of_experts", proto, x=np.zeros((2, HIDDEN)))


def test_the_older_shapes_of_the_weights():
    weights = dense("")
    weights |= {name: weights[name].reshape(EXPERTS, *weights[name].shape[:0:-1]) for name in ("w1", "w2")}
    check("mixture_of_experts", experts("MoE", 'k=2, activation_type="relu"', "w1, b1, w2, b2", **weights))


@pytest.mark.parametrize("layout", ["halves", "third layer", "gated silu"])
def test_gates_that_only_the_cuda_provider_runs(layout):
    weights = dense(SWIGLU)
    interleaved = experts("MoE", f"{SWIGLU}, k=2", "w1, b1, w2, b2", **weights)
    gate, linear = ({name: weights[f"{name}1"][:, start::2] for name in "wb"} for start in (0, 1))
    if layout == "halves":
        weights |= {f"{name}1": np.concatenate([gate[name], linear[name]], 1) for name in "wb"}
        proto = experts("MoE", 'activation_type="swiglu", swiglu_fusion=2, k=2', "w1, b1, w2, b2", **weights)
    else:
        weights |= {"w1": gate["w"], "b1": gate["b"], "w3": linear["w"], "b3": linear["b"]}
        name = "swiglu" if layout == "third layer" else "silu"
        proto = experts("MoE", f'activation_type="{name}", k=2', "w1, b1, w2, b2, w3, b3", **weights)
    check("mixture_of_experts", proto, lambda **feed: run(interleaved, feed))


def packed(attributes, bits=4, block=0, zeros=False, rest="", kind="float"):
    weights = dense(attributes)
    for number in "12":
        _, width, depth = weights[f"w{number}"].shape
        shape = (EXPERTS, width, depth // block) if block else (EXPERTS, width)
        weights[f"w{number}"] = integers(0, 256, EXPERTS, width, depth * bits // 8, dtype=np.uint8)
        weights[f"s{number}"] = normal(*shape) / 2 ** (bits + 1)
        weights[f"z{number}"] = integers(0, 256, *shape[:-1], -(-shape[-1] * bits // 8), dtype=np.uint8)
    attributes += f", expert_weight_bits={bits}" + f", block_size={block}" * bool(block)
    return experts("QMoE", attributes, "w1, s1, b1, w2, s2, b2" + ", , , , z1, z2" * zeros + rest, kind, **weights)


@pytest.mark.parametrize(("bits", "block"), [(4, 0), (4, 16), (4, 32), (8, 0), (8, 16), (2, 16)])
@pytest.mark.parametrize("zeros", [False, True])
def test_integer_weights_stay_quantised(bits, block, zeros, monkeypatch):
    monkeypatch.setenv("ORT_QMOE_CPU_QNBIT_GEMM", "0")  # That kernel rounds the activations to 8 bits.
    proto = packed(f"{GATED}, k=2, normalize_routing_weights=1", bits, block, zeros)
    assert check("mixture_of_experts", proto, atol=1e-4).ops.count("DequantizeLinear") == 2


@pytest.mark.parametrize("attributes", [SWIGLU, 'activation_type="silu"'])
@pytest.mark.parametrize("normalises", [0, 1])
@pytest.mark.parametrize("rest", ["", ", " * 7 + "g"])
def test_quantised_routing(attributes, normalises, rest):
    proto = packed(f"{attributes}, k=2, normalize_routing_weights={normalises}", rest=rest)
    check("mixture_of_experts", proto, atol=1e-4)


def test_the_reference_keeps_its_activations_in_float32(tmp_path):
    proto = packed(f"{SWIGLU}, k=2, normalize_routing_weights=1", 8, 16)
    assert trtready.prepare(write(proto), output=tmp_path / "out", target="rtx", build=False).status == "prepared"


def test_half_precision_without_normalising_has_two_meanings():
    (blocker, *_) = prepared(packed(f"{SWIGLU}, k=2", kind="float16")).work.blockers
    assert "CPU and CUDA" in blocker.reason


def test_quantised_equal_scores():
    proto = packed(f"{SWIGLU}, k=2, normalize_routing_weights=1")
    check("mixture_of_experts", proto, x=np.zeros((2, HIDDEN)), atol=1e-4)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ("use_sparse_mixer=1", "sparse mixer"),
        ("weights_prepacked=1", "shuffled"),
        ('quant_type="fp4"', "not integers"),
        ("k=5", "5 of 4"),
    ],
)
def test_what_is_declined(attributes, reason):
    assert reason in prepared(packed(f"{SWIGLU}, {attributes}")).work.blockers[0].reason


@pytest.mark.parametrize("position", POSITIONS[1:])
@pytest.mark.parametrize("is_quantised", [False, True])
def test_positions(position, is_quantised):
    routing = f"{SWIGLU}, k=2, normalize_routing_weights=1"
    proto = packed(routing, 4, 32) if is_quantised else experts("MoE", routing, "w1, b1, w2, b2", **dense(SWIGLU))
    check_at(position, "mixture_of_experts", proto, atol=1e-4)
