"""Dependencies point one way."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import ascend_runner as ar
import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/ascend_runner"
# Operators are methods of a value, and make new values in its graph.
ALLOWED = {(("_graph", "value"), ("ops",)), (("_graph", "value"), ("_graph", "graph"))}


def check_each_level(edges):
    """At each level of the tree of modules, its children have no cycle among them."""
    levels = {}
    for source, target in edges:
        depth = next(
            (n for n, (a, b) in enumerate(zip(source, target, strict=False)) if a != b), None
        )
        if depth is not None:
            levels.setdefault(source[:depth], {}).setdefault(source[depth], set()).add(
                target[depth]
            )
    for level in levels.values():
        TopologicalSorter(level).prepare()


def test_the_python_package_has_no_cycle():
    edges = set()
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = own[: -node.level]
                names = [node.module] if node.module else [alias.name for alias in node.names]
                edges |= {(own, (*base, *name.split("."))) for name in names}
    assert edges > ALLOWED
    check_each_level(edges - ALLOWED)


def paths_in(text):
    """Each path that starts at `crate` or `super`, with its braces multiplied out."""
    text = re.sub(r"//.*", "", text.partition("#[cfg(test)]\nmod tests")[0])
    for start in re.finditer(r"(?<![\w:$])(crate|super)::", text):
        stack, path = [], []
        for token in re.finditer(r"\w+|::|\S", text[start.start() :]):
            if (word := token[0]) == "{" and (
                stack or text[start.start() + token.start() - 1] == ":"
            ):
                stack.append(list(path))
            elif word in ",}" and stack:
                yield path
                path = list(stack[-1] if word == "," else stack.pop())
            elif re.fullmatch(r"\w+", word):
                path.append(word)
            elif word not in ("::", "*"):
                yield path
                break


@pytest.mark.parametrize("lib", sorted(ROOT.glob("rust/*/src/lib.rs")), ids=lambda x: x.parts[-3])
def test_the_top_modules_of_a_crate_have_no_cycle(lib):
    modules = {x.stem for x in lib.parent.iterdir()}
    exported = {
        name: module
        for module, names in re.findall(r"use (\w+)::([^;]+);", lib.read_text())
        if module in modules
        for name in re.findall(r"\w+", names)
    }
    edges = set()
    for path in set(lib.parent.rglob("*.rs")) - {lib}:
        own = tuple(x for x in path.relative_to(lib.parent).with_suffix("").parts if x != "mod")
        for first, *rest in paths_in(path.read_text()):
            if rest and (first == "crate" or len(own) == 1):
                edges.add(
                    (own[:1], (rest[0] if rest[0] in modules else exported.get(rest[0], ""),))
                )
    check_each_level(edges)


def test_the_stub_of_the_package_has_its_names():
    stub = ast.parse((PACKAGE / "__init__.pyi").read_text())
    assert sorted(ast.literal_eval(stub.body[-1].value)) == sorted(ar.__all__)
    assert all(hasattr(ar, name) for name in ar.__all__)


@pytest.mark.parametrize(
    "name", ["Graph", "Value", "ops", "Runner", "Reproducer", "Operator", "dump", "compare"]
)
def test_any_name_can_be_the_first_to_be_imported(name):
    subprocess.run([sys.executable, "-c", f"from ascend_runner import {name}"], check=True)
