"""The pass that replaces simulated quantization with integer arithmetic, one rule an operator.

A rule gets its operands as `Realized` values where an earlier rule made them so, and as plain nodes
otherwise. What no rule takes stays in float. A quantization scheme is a set of rules.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import tvm

from qtvm.ir.builder import Rewriter, emit
from qtvm.ir.graph import Expr, Graph, Node


class Realized(ABC):
    """A real-valued tensor, held as integers and what they are to be scaled by."""

    @abstractmethod
    def to_float(self) -> Expr: ...

    def shared(self) -> "Realized":
        """The form to keep when several operators read the value."""
        return self


class Rule(ABC):
    operators: ClassVar[Iterable[str]]

    @abstractmethod
    def apply(self, realize: "Realize", node: Node) -> Realized | Expr | None:
        """The node's value, or None to leave it in float."""


class Realize(Rewriter):
    def __init__(self, graph: Graph, rules: Iterable[Rule]) -> None:
        super().__init__(graph)
        self._rules = {operator: rule for rule in rules for operator in rule.operators}

    def operands(self, node: Node) -> list[Any]:
        """Each operand's `Realized` value, or None if it is a plain tensor."""
        values = map(self.values.get, node.args)
        return [value if isinstance(value, Realized) else None for value in values]

    def rewrite(self, node: Node) -> Realized | Expr:
        value = self._rules[node.op].apply(self, node) if node.op in self._rules else None
        if value is None:
            return self.copy(node)
        if isinstance(value, Realized):
            return value.shared() if len(node.users) > 1 else value
        return emit(value)

    def tensor(self, node: Node) -> Expr:
        value = super().tensor(node)
        return value.to_float() if isinstance(value, Realized) else value


def realize(module: tvm.IRModule, rules: Iterable[Rule]) -> tvm.IRModule:
    return Realize(Graph(module), rules).run()
