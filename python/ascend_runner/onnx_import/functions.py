"""Inlining the functions that a model defines."""

from collections.abc import Iterable, Iterator

from onnx import ModelProto, NodeProto, inliner

from .._native import UnsupportedError


def _with_branches(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_branches(attribute.g.node)


def inline_functions(given: ModelProto) -> ModelProto:
    """onnx's inliner drops default attributes, so each call is given them first."""
    model = ModelProto()
    model.CopyFrom(given)
    functions = {(x.domain, x.name, x.overload): x for x in model.functions}
    # Each body, with the attributes of its function that a call may leave without a value.
    bodies = [(model.graph.node, []), *((x.node, list(x.attribute)) for x in model.functions)]
    for nodes, optional in bodies:
        for call in _with_branches(nodes):
            called = functions.get((call.domain, call.op_type, call.overload))
            passed = {x.name: x.ref_attr_name for x in call.attribute}
            for default in called.attribute_proto if called else ():
                if default.name not in passed:
                    call.attribute.append(default)
                elif passed[default.name] in optional:
                    raise UnsupportedError(
                        f"{call.op_type}'s attribute {default.name} has a default, and is passed "
                        "on from one that has none"
                    )
    return inliner.inline_local_functions(model, convert_version=True)
