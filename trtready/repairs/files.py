"""Repairs that the loader and the driver make themselves, because nothing else can run before them."""

from trtready.rewrite.rule import describe

DESCRIBED = (
    describe("unsorted_nodes", "exact", "Nodes were stored before the nodes that feed them, and are put in order."),
    describe(
        "duplicate_node_names", "exact", "Nodes shared a name, which ONNX Runtime refuses. Later ones get a number."
    ),
    describe(
        "duplicate_tensor_names",
        "interpretation",
        "Several nodes wrote the same tensor. Each reader gets the latest one before it.",
    ),
    describe(
        "opset_import_missing",
        "interpretation",
        """The file did not say which opset it uses.

    The newest opset up to 21 in which every node has a valid form is taken, and version 1 for another domain.""",
    ),
    describe(
        "unknown_ir_version", "exact", "The file's IR version is one that runtimes refuse, and is set to fit the opset."
    ),
    describe(
        "opset_too_new",
        "exact",
        """The opset is newer than ONNX Runtime loads, and is lowered.

    Operators and attributes that only the newer opset has are left to the other rules.""",
    ),
    describe(
        "old_opset",
        "exact",
        """Operators in a form that TensorRT or ONNX Runtime no longer takes are rewritten in today's.

    Every model is saved at opset 21, or the lowest later one that holds it. This repair is listed for opsets before 9,
    and for Upsample and Scatter in an opset that has dropped them.""",
    ),
    describe(
        "weights_listed_as_inputs",
        "exact",
        "Weights were listed as inputs too, which stops them being folded. They are plain constants now.",
    ),
    describe("sparse_weights", "exact", "Sparse weights, which TensorRT cannot read, are made dense."),
    describe(
        "local_function",
        "exact",
        "Calls to the model's own functions are inlined, so that their nodes can be repaired.",
    ),
    describe(
        "stale_value_info",
        "exact",
        "Types or shapes stored in the file were wrong, which corrupts ONNX Runtime's results. All are computed anew.",
    ),
)
