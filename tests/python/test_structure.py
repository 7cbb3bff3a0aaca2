"""The source's folders depend on each other one way, so that each can be read alone."""

import ast
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "src"
PACKAGE = ROOT / "python" / "pagewarp"


def includes(root):
    """(file, file that it includes), both from `root`. The public headers lie outside it."""
    return [
        (file.relative_to(root), Path(target))
        for file in sorted(root.rglob("*"))
        if file.suffix in {".cpp", ".hpp", ".cu", ".cuh"}
        for target in re.findall(r'^#include "(?!pagewarp/)(.+?)"', file.read_text("utf-8"), re.M)
    ]


def imported_names(file, package):
    """Those inside functions count too: a late import hides a cycle, and does not remove it."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports(root):
    """(file, `__init__.py` of the innermost package that it imports from), both from `root`."""
    edges = []
    for file in sorted(root.rglob("*.py")):
        for name in imported_names(file, ".".join(file.parent.relative_to(root.parent).parts)):
            top, *rest = name.split(".")
            if top == root.name:
                path = Path(*rest)
                folder = next(p for p in (path, *path.parents) if (root / p).is_dir())
                edges.append((file.relative_to(root), folder / "__init__.py"))
    return edges


def find_cycle(edges, *, own_files):
    """The edges that make a cycle among some folder's subfolders, or none.

    With `own_files`, the files that lie directly in that folder count as one more subfolder.
    """
    graph = defaultdict(dict)
    for user, used in edges:
        common = next(folder for folder in user.parents if folder in used.parents)
        ends = [Path(*file.parent.parts[: len(common.parts) + 1]) for file in (user, used)]
        if ends[0] != ends[1] and (own_files or common not in ends):
            graph[common, ends[0]][common, ends[1]] = f"{user} -> {used}"
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return sorted(graph[user][used] for used, user in pairwise(error.args[1]))
    return []


def test_includes_name_their_file_from_the_top_of_the_source():
    edges = includes(SOURCE)
    assert edges
    assert [
        edge for edge in edges if ".." in edge[1].parts or not (SOURCE / edge[1]).exists()
    ] == []


def test_the_source_has_no_folder_cycle():
    assert find_cycle(includes(SOURCE), own_files=True) == []


@pytest.mark.parametrize(
    ("folder", "stranger"),
    [
        ("runtime", "attention"),
        ("runtime", "gemm"),
        ("gemm", "attention"),
        ("moe", "attention"),
        ("indexer", "attention"),
        ("attention", "gemm"),
        ("attention/sm90/decode", "attention/sm90/general"),
        ("attention/sm90/general", "attention/sm90/decode"),
    ],
)
def test_can_be_read_without(folder, stranger):
    used = [used for user, used in includes(SOURCE) if user.is_relative_to(folder)]
    assert used
    assert (SOURCE / stranger).is_dir()
    assert [file for file in used if file.is_relative_to(stranger)] == []


def test_the_sub_packages_have_no_cycle():
    # A package's own modules both export its sub-packages' names and are imported by them.
    edges = imports(PACKAGE)
    assert edges
    assert find_cycle(edges, own_files=False) == []


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("first", "second", "third", "fourth"),
    [
        ("op/a/1.cuh", "op/b/2.cuh", "op/b/3.cuh", "op/a/4.cuh"),
        ("a/x/1.hpp", "b/x/2.hpp", "b/y/3.hpp", "a/y/4.hpp"),
        ("op/1.cpp", "op/cpu/2.hpp", "op/cpu/3.cpp", "op/4.hpp"),
    ],
    ids=["leaves", "top-level", "parent"],
)
def test_a_cycle_of_includes_is_found(tmp_path, first, second, third, fourth):
    write(tmp_path, {first: f'#include "{second}"'})
    assert find_cycle(includes(tmp_path), own_files=True) == []
    write(tmp_path, {third: f'#include "{fourth}"'})
    found = find_cycle(includes(tmp_path), own_files=True)
    assert found == [f"{first} -> {second}", f"{third} -> {fourth}"]


@pytest.mark.parametrize(
    "line",
    ["import top.a.one", "from top import a", "from ..a.one import x", "def f(): import top.a"],
)
def test_a_cycle_of_imports_is_found(tmp_path, line):
    root = write(tmp_path / "top", {"a/one.py": "from top.b import two", "b/two.py": line})
    found = find_cycle(imports(root), own_files=False)
    assert found == ["a/one.py -> b/__init__.py", "b/two.py -> a/__init__.py"]
