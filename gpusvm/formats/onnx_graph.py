"""Builds ONNX graphs from ordinary Python expressions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

try:
    from onnx import helper, numpy_helper
except ImportError as error:
    raise ImportError("The onnx format needs the onnx package: install gpusvm[onnx].") from error

OPSET, IR_VERSION = 17, 8
# The first opsets in which ReduceSum and ReduceMax take their axes as an input.
OLDEST_OPSET, MAX_TAKES_AXES = 13, 18


def _operator(kind: str, swap: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: a.graph.node(kind, *((b, a) if swap else (a, b)))


class Value:
    """A tensor in a graph."""

    __array_ufunc__ = None  # so that NumPy leaves `array * value` to the value

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name

    __add__, __radd__ = _operator("Add"), _operator("Add", swap=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swap=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swap=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swap=True)
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __matmul__ = _operator("MatMul")

    def take(self, indices: Any, axis: int) -> Value:
        return self.graph.Gather(self, indices, axis=axis)

    def sum(self, axis: int, keep: bool = False) -> Value:
        return self.graph.ReduceSum(self, [axis], keepdims=int(keep))

    def max(self, axis: int, keep: bool = False) -> Value:
        if self.graph.opset >= MAX_TAKES_AXES:
            return self.graph.ReduceMax(self, [axis], keepdims=int(keep))
        return self.graph.ReduceMax(self, axes=[axis], keepdims=int(keep))

    def cast(self, dtype: Any = np.float64) -> Value:
        return self.graph.Cast(self, to=tensor_type(dtype))


def tensor_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare(value: Value, dtype: Any, shape: Sequence[int | str] | None = None) -> Any:
    return helper.make_tensor_value_info(value.name, tensor_type(dtype), shape)


class Graph:
    """``graph.Exp(x)`` adds a node. Floating constants become `real`, and whole ones int64."""

    def __init__(self, opset: int = OPSET, prefix: str = "t") -> None:
        if opset < OLDEST_OPSET:
            raise ValueError(f"gpusvm's graphs need opset {OLDEST_OPSET} or later, not {opset}.")
        self.opset = opset
        self.real: Any = np.float64
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._names: Iterator[str] = (f"{prefix}{i}" for i in itertools.count())

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        return functools.partial(self.node, kind)

    def value(self, name: str | None = None) -> Value:
        return Value(self, name or next(self._names))

    def constant(self, array: Any, dtype: Any = None) -> Value:
        array, value = np.asarray(array), self.value()
        dtype = dtype or {"f": self.real, "i": np.int64, "U": object}.get(array.dtype.kind, bool)
        self.constants.append(numpy_helper.from_array(array.astype(dtype), value.name))
        return value

    def node(self, kind: str, *inputs: Any, outputs: Any = None, **attributes: Any) -> Any:
        names = [(x if isinstance(x, Value) else self.constant(x)).name for x in inputs]
        results = outputs or [self.value()]
        self.nodes.append(helper.make_node(kind, names, [x.name for x in results], **attributes))
        return results if outputs else results[0]

    def loop(
        self, count: int, state: list[Value], step: Callable[..., tuple[Any, list[Value]]]
    ) -> list[Value]:
        """At most `count` times: ``go_on, state = step(turn, *state)``, where None is true."""
        outer, self.nodes = self.nodes, []
        turn, going, *inputs = (self.value() for _ in range(2 + len(state)))
        go_on, results = step(turn, *inputs)
        go_on, *results = (self.Identity(x) for x in (go_on or going, *results))
        body = helper.make_graph(
            self.nodes,
            next(self._names),
            [declare(turn, np.int64, []), declare(going, bool, [])]
            + [declare(x, np.float64) for x in inputs],
            [declare(go_on, bool, [])] + [declare(x, np.float64) for x in results],
        )
        self.nodes = outer
        return self.Loop(count, True, *state, body=body, outputs=[self.value() for _ in state])

    def serialized(self, name: str, inputs: list[Any], outputs: list[Any], notes: Any) -> bytes:
        model = helper.make_model(
            helper.make_graph(self.nodes, name, inputs, outputs, self.constants),
            opset_imports=[helper.make_opsetid("", self.opset)],
            ir_version=IR_VERSION,
            producer_name="gpusvm",
        )
        helper.set_model_props(model, notes)
        return model.SerializeToString()
