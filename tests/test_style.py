"""Rules for the source that ruff has no check for."""

import ast

import pytest
from helpers import ROOT

pytestmark = pytest.mark.unit


def is_text(node):
    is_literal = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_literal or isinstance(node, ast.JoinedStr)


def faults_in(source):
    """Yield the line and the description of each thing that makes the source hard to read."""
    module = ast.parse(source)
    if not ast.get_docstring(module):
        yield 1, "the module has no docstring"
    for node in module.body:
        is_definition = isinstance(node, ast.ClassDef | ast.FunctionDef)
        if is_definition and not node.name.startswith("_") and not ast.get_docstring(node):
            yield node.lineno, f"{node.name} has no docstring"
    for node in ast.walk(module):
        match node:
            case ast.Assign(targets=[ast.Tuple()], value=ast.Tuple()):
                yield node.lineno, "write one assignment per line"
            case ast.Starred(value=ast.Tuple() | ast.List(), ctx=ast.Load()):
                yield node.lineno, "pass the values themselves, by keyword"
            case ast.BinOp(op=ast.Mult(), left=left, right=ast.Compare() | ast.BoolOp()):
                if is_text(left) or isinstance(left, ast.List | ast.Tuple):
                    yield node.lineno, "use an if, and do not multiply by a condition"


def test_each_rule_finds_its_fault():
    source = "def f():\n    a, b = 1, 2\n    g(*(a, b))\n    return 's' * (a != 1)\n"
    assert sorted(line for line, _ in faults_in(source)) == [1, 1, 2, 3, 4]


def test_the_source_keeps_the_rules():
    faults = [
        f"{path.relative_to(ROOT)}:{line}: {description}"
        for path in sorted((ROOT / "vlatune").rglob("*.py"))
        for line, description in faults_in(path.read_text(encoding="utf-8"))
    ]
    assert not faults
