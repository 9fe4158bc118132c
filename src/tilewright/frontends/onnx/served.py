"""An ONNX model as a `Source`."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import msgpack

from tilewright.dtypes import DType
from tilewright.frontends.onnx.source import Definition, OnnxModel, Unsupported, extents_name
from tilewright.frontends.serving.ports import Port
from tilewright.frontends.serving.source import Given, HostStep, Imported
from tilewright.graph.views import View
from tilewright.ops.tensor import Tensor


class OnnxSource:
    """The translations load on first use, which for a saved model may be never."""

    kind = "onnx"

    def __init__(self, model: OnnxModel) -> None:
        self.model, self.title, self.length = model, model.title, len(model.nodes)
        self.constants: Mapping[str, View] = model.constants
        self.inputs: Sequence[Port] = model.inputs
        self.optional_inputs: Sequence[Port] = model.optional_inputs
        self.outputs: Sequence[Port] = model.outputs
        self._announced: set[str] = set()

    @staticmethod
    def read(model: Any) -> "OnnxSource":
        from tilewright.frontends.onnx.loading import read
        from tilewright.frontends.onnx.standard import survey

        source = OnnxSource(read(model))
        source._announce(survey(source.model))
        return source

    @staticmethod
    def restore(title: str, definition: bytes, constants: dict[str, View]) -> "OnnxSource":
        return OnnxSource(OnnxModel(title, msgpack.decode(definition, type=Definition), constants))

    def definition_bytes(self) -> bytes:
        return msgpack.encode(self.model.definition)

    def check(self, inputs: Mapping[str, Tensor]) -> None:
        """An ONNX model asks no more than its ports say."""

    def _announce(self, operators: set[str]) -> None:
        if new := sorted(operators - self._announced):
            self._announced |= operators
            message = (
                f"{self.title} runs {', '.join(new)} on the host, through onnx's own implementation, which is slow"
            )
            warnings.warn(message, stacklevel=4)

    def alive_at(self, position: int) -> Sequence[str]:
        return [*self.model.alive_at(position), extents_name(position)]

    def import_stage(self, start: int, names: Collection[str], given: Given, dtype: DType | None) -> Imported:
        from tilewright.frontends.onnx.importer import import_stage

        return import_stage(self.model, start, names, given, dtype)

    def host_step(self, position: int) -> HostStep:
        from tilewright.frontends.onnx.host import HOST_OPERATORS

        node = self.model.nodes[position]
        try:
            if node.function or node.operator not in HOST_OPERATORS:
                raise Unsupported
            operator = HOST_OPERATORS[node.operator]([*map(self.model.is_constant, node.inputs)], **node.values)
        except Unsupported:
            from tilewright.frontends.onnx.standard import on_host

            self._announce({node.operator})
            description = f"{node.operator} on the host, through onnx's own implementation"
            return HostStep(node.name, description, node.reads, on_host(self.model.definition, node))

        def run(values: Mapping[str, Any]) -> dict[str, Any]:
            return dict(zip(node.outputs, operator(*map(values.get, node.inputs)), strict=False))

        return HostStep(node.name, f"{node.operator} on the host", node.reads, run)
