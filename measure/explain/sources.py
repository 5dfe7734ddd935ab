"""Names a stack's frames after the project's own functions and lines, in terms that hold across commits."""

import ast
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path

from longwatch.measure.explain.stacks import Frame, Stack
from longwatch.measure.runner.checkouts.environment import source_folder

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Function:
    """The same in two commits if its file and qualified name are. A library's has no line."""

    file: str
    name: str
    line: int = field(default=0, compare=False)
    body: str = field(default="", compare=False, repr=False)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True)
class Line:
    """The same in two commits if its function and its text are."""

    function: Function
    text: str
    number: int = field(compare=False)


@dataclass(frozen=True)
class Site:
    """Where a cost arose: the project's functions on the stack, the innermost one's line, and a library it called."""

    callers: tuple[Function, ...]
    line: Line
    library: Function | None


class Sources:
    def __init__(self, environment: Path, checkout: Path, subdir: str, others: Mapping[Path, Path]) -> None:
        """`others` has the project's folders outside the checkout, each with its path in the repository."""
        self._roots = {checkout.resolve(): Path(), **{root.resolve(): name for root, name in others.items()}}
        self._environment = environment.resolve()
        self._installed_from = source_folder(checkout / subdir)
        self._lines = cache(self._read)

    def site(self, stack: Stack) -> Site | None:
        """None where the project has no part in it. A comprehension or a lambda counts as the function around it."""
        own = [(depth, line) for depth, frame in enumerate(stack) if (line := self._line(frame))]
        if not own:
            return None
        functions = [line.function for _, line in own]
        callers = tuple(one for one, inner in pairwise(functions) if one != inner)
        depth, line = own[-1]
        # Each commit may have its own copy of a library, in another folder.
        called = (Function("/".join(file.split("/")[-2:]), name) for file, _, name in stack[depth + 1 :])
        return Site(callers, line, next(called, None))

    def _line(self, frame: Frame) -> Line | None:
        lines = self._lines(frame[0])
        return lines[min(max(frame[1], 1), len(lines)) - 1] if lines else None

    def _read(self, file: str) -> list[Line]:
        """None of a file that is not the project's."""
        path = Path(file).resolve()
        if path.is_relative_to(self._environment) and "site-packages/" in file:  # built and installed by asv
            path = (self._installed_from / file.rpartition("site-packages/")[2]).resolve()
        root = next((root for root in self._roots if path.is_relative_to(root)), None)
        if root is None:
            return []
        try:
            with tokenize.open(path) as source:
                text = source.read()
            tree = ast.parse(text)
        except (OSError, SyntaxError, ValueError):  # a library's, generated, or not Python
            return []
        name, texts = (self._roots[root] / path.relative_to(root)).as_posix(), text.split("\n")
        owners = [Function(name, "<module>", 1)] * len(texts)
        for qualified, node in _definitions(tree, ""):
            first, last = min(one.lineno for one in (node, *node.decorator_list)), node.end_lineno or node.lineno
            function = Function(name, qualified, node.lineno, "".join(map(ast.dump, node.body)))
            owners[first - 1 : last] = [function] * (last - first + 1)
        # A decorated function's code starts at its decorator.
        return [
            Line(owner, text.strip(), max(number, owner.line))
            for number, (owner, text) in enumerate(zip(owners, texts, strict=True), 1)
        ]


def _definitions(node: ast.AST, prefix: str) -> Iterator[tuple[str, _Definition]]:
    """Each function before those inside it."""
    for child in ast.iter_child_nodes(node):
        inner = f"{prefix}{child.name}." if isinstance(child, _Definition | ast.ClassDef) else prefix
        if isinstance(child, _Definition):
            yield prefix + child.name, child
        yield from _definitions(child, inner)
