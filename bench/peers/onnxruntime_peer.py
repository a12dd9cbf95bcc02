"""Builds an ONNX graph by running a workload on symbols, and times a session on it."""

from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from peer import Array, Function, Peer, Weights

CONTRIB = "com.microsoft"  # ONNX Runtime's own fused operators.
INPUT_NAMES = [f"input{i}" for i in range(16)]


class Symbol:
    def __init__(self, graph: "OnnxRuntime", name: str) -> None:
        self.node = graph.node
        self.name = name

    def __add__(self, other: Array) -> "Symbol":
        return self.node("Add", self, other)

    def __sub__(self, other: Array) -> "Symbol":
        return self.node("Sub", self, other)

    def __mul__(self, other: Array) -> "Symbol":
        return self.node("Mul", self, other)

    def __getitem__(self, index: tuple[slice, int | slice]) -> "Symbol":
        """Only `[:, i]` and `[:, a:b]`."""
        if isinstance(index[1], int):
            return self.node("Gather", self, np.array(index[1]), axis=1)
        return self.node("Slice", self, *np.array([[index[1].start], [index[1].stop], [1]]))


class OnnxRuntime(Peer):
    def __init__(self, mode: str, threads: int) -> None:
        self.version = onnxruntime.__version__
        self.threads = threads
        self.nodes: list[Any] = []
        self.constants: dict[int, tuple[Array, Any]] = {}
        node = self.node
        self.relu, self.abs = partial(node, "Relu"), partial(node, "Abs")
        self.sigmoid, self.tanh = partial(node, "Sigmoid"), partial(node, "Tanh")
        self.flatten, self.take = partial(node, "Flatten"), partial(node, "Gather")
        self.linear = lambda x, w, b: (
            node("MatMul", x, w) if b is None else node("MatMul", x, w) + b
        )
        self.logits = lambda x, table: node("MatMul", x, table.T.copy())
        self.layer_norm = partial(node, "LayerNormalization")
        self.gelu = partial(node, "FastGelu", domain=CONTRIB)
        self.attention = self.cached_attention
        self.conv = lambda x, w, stride, pad: node(
            "Conv", x, w, strides=[stride] * 2, pads=[pad] * 4
        )
        self.batch_norm = lambda x, mean, var, w, b, _: node(
            "BatchNormalization", x, w, b, mean, var
        )
        self.max_pool = lambda x, size, stride, pad: node(
            "MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[pad] * 4
        )
        self.global_mean = lambda x: self.flatten(node("GlobalAveragePool", x))

    def cached_attention(self, mixed: Symbol, heads: int, cache: tuple[Symbol, ...]) -> Symbol:
        self.node("Split", mixed, axis=2, outputs=3)
        parts = [Symbol(self, name) for name in self.nodes[-1].output]
        unused = [Symbol(self, "")] * 3
        inputs = [*parts, *unused, *cache]
        return self.node("MultiHeadAttention", *inputs, num_heads=heads, domain=CONTRIB, outputs=3)

    def name_of(self, value: Array) -> str:
        if isinstance(value, Symbol):
            return value.name
        values = np.array(value, np.float32) if isinstance(value, float) else value
        name = f"constant{id(value)}"
        self.constants[id(value)] = (value, numpy_helper.from_array(values, name))
        return name

    def node(self, op: str, *inputs: Array, outputs: int = 1, **attributes: Any) -> Symbol:
        names = [self.name_of(value) for value in inputs if value is not None]
        results = [f"value{len(self.nodes)}.{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, **attributes))
        return Symbol(self, self.nodes[-1].output[0])

    def array(self, values: Array) -> Array:
        return values.transpose(0, 3, 1, 2).copy() if values.ndim == 4 else values

    def plain(self, values: Array) -> Array:
        return values

    def weight(self, values: Array) -> Array:
        return values.T.copy() if values.ndim == 2 else values

    def session_for(self, function: Function, inputs: dict[str, Array]) -> Any:
        output = function(*(Symbol(self, name) for name in inputs))
        declare = helper.make_tensor_value_info
        graph = helper.make_graph(
            self.nodes,
            "workload",
            [
                declare(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for name, x in inputs.items()
            ],
            [declare(output.name, TensorProto.FLOAT, None)],
            [tensor for _, tensor in self.constants.values()],
        )
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)]
        model = helper.make_model(graph, ir_version=8, opset_imports=opsets)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        return onnxruntime.InferenceSession(model.SerializeToString(), options)

    def inference(self, function: Function, weights: Weights) -> Function:
        sessions: list[Any] = []

        def call(*inputs: Array) -> Array:
            named = dict(zip(INPUT_NAMES, inputs, strict=False))
            if not sessions:
                sessions.append(self.session_for(partial(function, weights), named))
            return sessions[0].run(None, named)[0]

        return call
