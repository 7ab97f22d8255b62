"""Every small change that can be made to the functions of a module."""

from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from pathlib import Path
from types import CodeType, ModuleType

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

_LEFT_OUT = ("assignment", "argument.removal", "string.lower", "string.upper")
"""mypy refuses nearly all of the first two kinds. The others repeat `string.wrap`."""


@dataclass(frozen=True)
class Mutant:
    name: str
    """Such as `table.move: if state {is -> is not}`. With no line number, it outlasts edits elsewhere."""
    module: ModuleType
    owner: str | None
    code: CodeType
    """It defines the changed function."""
    lines: range
    """Those of the changed statement."""

    def apply(self):
        made = {}
        exec(self.code, vars(self.module), made)
        name, function = made.popitem()
        if self.owner:
            setattr(getattr(self.module, self.owner), name, function)
        else:  # In place, since other modules have imported it by name.
            getattr(self.module, name).__code__ = function.__code__


def mutants_of(module):
    path = Path(module.__file__)
    wrapper = MetadataWrapper(cst.parse_module(path.read_text()))
    tree, positions = wrapper.module, wrapper.resolve(PositionProvider)
    for owner, function in _functions(tree):
        before = tree.code_for_node(function)
        for node, statement in _nodes(function, function):
            lines = range(positions[statement].start.line, positions[statement].end.line + 1)
            for changed in _changes(node):
                after = tree.code_for_node(function.deep_replace(node, changed))
                name = f"{path.stem}.{function.name.value}: {_difference(before, after)}"
                yield Mutant(name, module, owner, compile(after, name, "exec"), lines)


def _functions(tree):
    for top in tree.body:
        owner, members = (top.name.value, top.body.body) if isinstance(top, cst.ClassDef) else (None, [top])
        yield from ((owner, each) for each in members if isinstance(each, cst.FunctionDef))


def _nodes(node, statement):
    """Each with the statement that it is in."""
    if not _decides_nothing(node):
        statement = node if isinstance(node, cst.BaseStatement) else statement
        yield node, statement
        for child in node.children:
            yield from _nodes(child, statement)


def _decides_nothing(node):
    """Log lines, the wording of messages, docstrings, assertions and annotations."""
    match node:
        case cst.Expr(value=cst.SimpleString() | cst.Call(func=cst.Attribute(attr=cst.Name(value="log")))):
            return True
        case cst.SimpleString():
            return " " in node.value
    return isinstance(node, cst.FormattedString | cst.Assert | cst.Annotation)


def _changes(node):
    """mutmut's, and the omissions that it does not make: of a step, of a branch, of half a condition."""
    for node_type, kind, operator in mutation_operators:
        if isinstance(node, node_type) and kind not in _LEFT_OUT:
            yield from operator(node)
    match node:
        case cst.Expr(value=cst.Call()) | cst.AugAssign():
            yield cst.Pass()
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Attribute() | cst.Subscript())]):
            yield cst.Pass()
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Tuple(elements=targets))]):
            for target in (each.value for each in targets if isinstance(each.value, cst.Attribute)):
                yield node.deep_replace(target, cst.Name("_"))
        case cst.If():
            yield node.with_changes(test=cst.Name("False"))
        case cst.BooleanOperation():
            for half in (node.left, node.right):
                yield half.with_changes(lpar=[*node.lpar, *half.lpar], rpar=[*half.rpar, *node.rpar])


def _difference(before, after):
    """The words that differ, with up to two words of their line on either side."""
    old, new = (
        [word for line in code.splitlines() for word in (*line.split(), "\n")] for code in (before, after)
    )
    start = _shared(old, new)
    end = len(old) - _shared(old[start:][::-1], new[start:][::-1])
    left = " ".join(old[max(0, start - 2) : start]).rpartition("\n")[2]
    right = " ".join(old[end : end + 2]).partition("\n")[0]
    was, now = _shortened(old[start:end]), _shortened(new[start : len(new) - len(old) + end])
    return " ".join(f"{left} {{{was} -> {now}}} {right}".split())


def _shared(one, other):
    """How many words they begin with in common."""
    return len(list(takewhile(bool, map(eq, one, other))))


def _shortened(words):
    text = " ".join(word for word in words if word != "\n")
    return text if len(text) <= 50 else f"{text[:47]}..."
