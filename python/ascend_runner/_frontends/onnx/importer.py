"""Walking an ONNX model: converting nodes, folding constants and expanding functions."""

import inspect
import math
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, NodeProto, TensorProto, defs, helper, inliner, numpy_helper
from onnx.checker import ValidationError

from ..._arrays import Array
from ..._graph.graph import Graph, imported_source
from ..._graph.value import Value
from ..._native import Error, UnsupportedError
from ..._run.runner import Runner
from ..values import Constant
from . import arithmetic, movement, norms, reductions  # noqa: F401 (they fill the table)
from .converters import CONVERTERS, dtype_of
from .functions import inline_functions
from .type_rules import check_types

OLDEST_OPSET, NEWEST_OPSET = 11, 29
# Many older operators have a body only from here on.
FUNCTIONS_OPSET = 18
MAX_NESTING = 12
# A folded result may be this long, or as long as its inputs.
FOLDED_ELEMENTS = 1 << 16
SCOPE_NAME_BYTES = 128

# None stands for the output of a node that was refused.
Values = MutableMapping[str, Value | None]

_MALFORMED = (ValidationError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


def import_model(given: str | os.PathLike[str] | onnx.ModelProto) -> tuple[Graph, set[Path]]:
    """The graph, and the files of external data that it was read from."""
    if not isinstance(given, str | os.PathLike | onnx.ModelProto):
        raise Error(f"from_onnx: given a {type(given).__name__}, expected a path or an ONNX model")
    path = None if isinstance(given, onnx.ModelProto) else Path(given)
    try:
        model = given if isinstance(given, onnx.ModelProto) else _read(Path(given))
        if not model.graph.output:
            raise Error("it has no graph with outputs")
        if model.functions:
            model = inline_functions(model)
        importer = _Importer(model, path)
        return importer.run(), importer.data_files
    except Error as error:
        raise type(error)(f"{path or 'the ONNX model'}: {error}") from None
    except (OSError, DecodeError, EncodeError, RuntimeError, *_MALFORMED) as error:
        raise Error(f"{path or 'the model'} cannot be read as ONNX: {error}") from None


def _read(path: Path) -> onnx.ModelProto:
    return onnx.load_model(path, format="protobuf", load_external_data=False)


def _scope_name(name: str) -> str:
    """The end of a name, which tells the most, as a folder in a dump can hold it."""
    name = "".join(c if c.isprintable() and c not in "/\\" else "." for c in name).strip(". ")
    return name.encode()[-SCOPE_NAME_BYTES:].decode(errors="ignore") or "Node"


@cache
def _keywords(converter: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(converter).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}


def _results(returned: Any, graph: Graph) -> list[Value]:
    results = returned if isinstance(returned, list | tuple) else [returned]
    return [x if isinstance(x, Value) else Constant(graph, x) for x in results]


class _Importer:
    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self.model, self.path = model, path
        self.graph = Graph(_scope_name(path.stem if path else model.graph.name or "Model"))
        self.graph._core.name_source(model.graph.name)
        versions = [x.version for x in model.opset_import if x.domain in ("", "ai.onnx")]
        self.opset = max(versions, default=NEWEST_OPSET)
        self.refused: dict[str, list[str]] = {}
        self.data_files: set[Path] = set()

    def run(self) -> Graph:
        source = self.model.graph
        values: Values = self._initializers(source)
        for port in source.input:
            if port.name not in values:
                values[port.name] = None
                with self._noting(f"input {port.name!r}"):
                    values[port.name] = self._input(port)
        self._add_nodes(source.node, values, 0)
        if self.refused:
            lines = [
                f"  {what} ({places[0]}{f' and {len(places) - 1} more' if places[1:] else ''})"
                for what, places in self.refused.items()
            ]
            raise UnsupportedError("\n".join(["these are not supported:", *lines]))
        for name, declared in {x.name: x.type.tensor_type.elem_type for x in source.output}.items():
            if (value := values.get(name)) is None:
                raise Error(f"nothing makes the output {name!r}")
            if declared and value.dtype != (expected := dtype_of(declared)):
                raise Error(f"the output {name!r} is {value.dtype}, but is declared as {expected}")
            with self._located(name, len(source.node)):
                self.graph.output(name, value)
        return self.graph

    @contextmanager
    def _noting(self, place: str, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.refused.setdefault(f"{prefix}{error}", []).append(place)

    @contextmanager
    def _located(self, name: str, position: int) -> Iterator[None]:
        file = self.path.name if self.path else self.graph.name
        token = imported_source.set((f"{name!r} in {file!r}", position))
        try:
            yield
        finally:
            imported_source.reset(token)

    def _array(self, tensor: TensorProto) -> Array:
        dtype_of(tensor.data_type)
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        if self.path is None:
            raise Error(f"{tensor.name!r} is external data; give the model's path")
        # A copy, so that the model does not keep the bytes.
        loaded = TensorProto()
        loaded.CopyFrom(tensor)
        # onnx refuses links, and paths that leave the folder. In a Hugging Face cache, though, the
        # model and its data are both links into one other folder.
        folder, real_folder = self.path.parent, self.path.resolve().parent
        for entry in loaded.external_data:
            if entry.key == "location" and (link := folder / entry.value).is_symlink():
                if link.resolve().parent == real_folder:
                    folder, entry.value = real_folder, link.resolve().name
                break
        self.data_files |= {folder / x.value for x in loaded.external_data if x.key == "location"}
        return numpy_helper.to_array(loaded, str(folder))

    def _initializers(self, source: onnx.GraphProto) -> dict[str, Value | None]:
        values: dict[str, Value | None] = {}
        for sparse in source.sparse_initializer:
            values[sparse.values.name] = None
            self.refused.setdefault("sparse initializers", []).append(repr(sparse.values.name))
        for tensor in source.initializer:
            values[tensor.name] = None
            with self._noting(f"initializer {tensor.name!r}"):
                name = tensor.name if source is self.model.graph else None
                values[tensor.name] = Constant(self.graph, self._array(tensor), name)
        return values

    def _input(self, port: onnx.ValueInfoProto) -> Value:
        if (kind := port.type.WhichOneof("value")) != "tensor_type":
            raise UnsupportedError(f"the type {kind}")
        dtype = dtype_of(port.type.tensor_type.elem_type)
        if not port.type.tensor_type.HasField("shape"):
            raise UnsupportedError("an input without a rank")
        dims = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else (dim.dim_param.strip("?") or f"{port.name}[{axis}]")
            for axis, dim in enumerate(port.type.tensor_type.shape.dim)
        ]
        return self.graph.input(port.name, dims, dtype)

    def _add_nodes(self, nodes: Iterable[NodeProto], values: Values, depth: int) -> None:
        if depth > MAX_NESTING:
            raise Error(f"functions and branches nest more than {MAX_NESTING} deep")
        for position, node in enumerate(nodes):
            name = node.name or f"{node.op_type}_{position}"
            if missing := [x for x in node.input if x and x not in values]:
                raise Error(f"node {name!r} reads {missing[0]!r}, which no earlier node makes")
            # A branch may reuse a name of the graph around it.
            own = values.maps[0] if isinstance(values, ChainMap) else values
            for at, made in enumerate(node.output):
                if made and (made in own or made in node.output[:at]):
                    raise Error(f"node {name!r} makes {made!r}, but that name is already in use")
            results: list[Value | None] = [None] * len(node.output)
            with self._noting(f"node {name!r}", f"{node.op_type}: "):
                try:
                    if depth:
                        results = self._add_node(node, values, depth) or results
                    else:
                        with self._located(name, position), self.graph.scope(_scope_name(name)):
                            self.graph._core.name_source(name)
                            results = self._add_node(node, values, depth) or results
                except UnsupportedError:
                    raise
                except (Error, *_MALFORMED) as error:
                    raise Error(f"node {name!r} ({node.op_type}): {error}") from None
            values.update((x, y) for x, y in zip(node.output, results, strict=False) if x)

    def _schema(self, node: NodeProto) -> Any:
        if node.domain not in ("", "ai.onnx"):
            raise UnsupportedError(f"this operator of the domain {node.domain}")
        if self.opset > min(NEWEST_OPSET, defs.onnx_opset_version()):
            raise UnsupportedError(f"opset {self.opset}, which is too new")
        if not defs.has(node.op_type, self.opset):
            raise UnsupportedError(f"this operator, which opset {self.opset} does not define")
        schema = defs.get_schema(node.op_type, self.opset)
        # An older model will do where the operator has not changed since.
        current = defs.get_schema(node.op_type, max(self.opset, OLDEST_OPSET))
        if current.since_version != schema.since_version:
            raise UnsupportedError(f"opset {self.opset}, which is older than {OLDEST_OPSET}")
        return schema

    def _add_node(self, node: NodeProto, values: Values, depth: int) -> list[Value | None] | None:
        schema, converter = self._schema(node), CONVERTERS.get(node.op_type)
        is_function = schema.has_function or schema.has_context_dependent_function
        if converter is None and not is_function and node.op_type != "If":
            raise UnsupportedError("this operator")
        known = _keywords(converter) - {"opset", "outputs"} if converter else schema.attributes
        if unknown := [x.name for x in node.attribute if x.name not in known]:
            raise UnsupportedError(f"the attribute {', '.join(unknown)}")
        if node.op_type == "Cast":
            dtype_of(helper.get_node_attr_value(node, "to"))
        inputs = [values[name] if name else None for name in node.input]
        if any(name and values[name] is None for name in node.input):
            return None
        if node.op_type == "If":
            return self._take_branch(node, inputs[0], values, depth)
        check_types(schema, inputs)
        if converter is not None:
            results = self._convert(converter, node, inputs)
            if results is not None:
                check_types(schema, inputs, results)
                return list(results)
        outer = self.opset
        if defs.get_schema(node.op_type, max(outer, FUNCTIONS_OPSET)).since_version <= outer:
            self.opset = max(outer, FUNCTIONS_OPSET)
        try:
            return self._expand(node, inputs, depth)
        finally:
            self.opset = outer

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            return self._array(value)
        return value.decode() if isinstance(value, bytes) else value

    def _convert(
        self, converter: Callable[..., Any], node: NodeProto, inputs: list[Value | None]
    ) -> list[Value] | None:
        count = max((at + 1 for at, name in enumerate(node.output) if name), default=1)
        context = {
            "opset": self.opset,
            "outputs": len(node.output) if node.op_type == "Split" else count,
        }
        options = {key: value for key, value in context.items() if key in _keywords(converter)}
        options |= {x.name: self._attribute(x) for x in node.attribute}
        if node.input and all(x is None or isinstance(x, Constant) for x in inputs):
            folded = self._fold(lambda *constants: converter(*constants, **options), inputs)
            if folded is not None:
                return folded
        returned = converter(*inputs, **options)
        return None if returned is NotImplemented else _results(returned, self.graph)

    def _fold(self, convert: Callable[..., Any], inputs: list[Any]) -> list[Value] | None:
        """Compute a node of constants now, unless that would make the graph much larger."""
        scratch = Graph("Constants")
        returned = convert(*(x if x is None else Constant(scratch, x.array) for x in inputs))
        if returned is NotImplemented:
            return None
        results = _results(returned, scratch)
        if all(isinstance(x, Constant) for x in results):
            return [Constant(self.graph, x.array) for x in results if isinstance(x, Constant)]
        sizes = [math.prod(dim for dim in x.shape if isinstance(dim, int)) for x in results]
        if sum(sizes) > max(FOLDED_ELEMENTS, sum(x.array.size for x in inputs if x is not None)):
            return None
        for index, result in enumerate(results):
            scratch.output(str(index), result)
        return [
            Constant(self.graph, np.asarray(x))
            for x in Runner(scratch, optimize=False, _internal=True)().values()
        ]

    def _take_branch(
        self, node: NodeProto, condition: Value | None, values: Values, depth: int
    ) -> list[Value | None]:
        if not isinstance(condition, Constant):
            raise UnsupportedError("a condition that is not a constant")
        taken = "then_branch" if condition.array.item() else "else_branch"
        branch = helper.get_node_attr_value(node, taken)
        inner = ChainMap(self._initializers(branch), values)
        self._add_nodes(branch.node, inner, depth + 1)
        return [inner[port.name] for port in branch.output]

    def _expand(
        self, node: NodeProto, inputs: list[Value | None], depth: int
    ) -> list[Value | None]:
        """Convert the body that ONNX defines for this node's types."""
        inner: Values = {x: y for x, y in zip(node.input, inputs, strict=True) if x}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inner.items()
            if x is not None
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        alone = helper.make_model(
            helper.make_graph([node], "Node", ports, results),
            opset_imports=[helper.make_opsetid("", self.opset)],
        )
        alone.graph.node[0].domain = ""
        try:
            body = inliner.inline_selected_functions(
                alone, [("", node.op_type)], inline_schema_functions=True
            ).graph.node
        except (RuntimeError, ValidationError) as error:
            raise UnsupportedError(f"this form, which onnx cannot expand: {error}") from None
        if any(part.op_type == node.op_type for part in body):
            raise UnsupportedError(f"this form, which opset {self.opset} does not expand")
        self._add_nodes(body, inner, depth + 1)
        return [inner[name] if name else None for name in node.output]
