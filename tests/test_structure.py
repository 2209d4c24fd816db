"""The source stays easy to find one's way in. `.importlinter` holds its layers."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = [ROOT / "src", *sorted(ROOT.glob("packages/*/src"))]
MAX_MODULES_PER_FOLDER = 18


@pytest.fixture(scope="module")
def modules():
    """Returns the tree of each hand-written module, by its path from the root."""
    paths = (path for source in SOURCES for path in sorted(source.rglob("*.py")))
    trees = {
        path.relative_to(ROOT): ast.parse(path.read_bytes())
        for path in paths
        if not path.stem.endswith("_pb2")
    }
    assert trees
    return trees


@pytest.fixture(scope="module")
def classes(modules):
    nodes = ((path, node) for path, tree in modules.items() for node in ast.walk(tree))
    return [(path, node) for path, node in nodes if isinstance(node, ast.ClassDef)]


@pytest.mark.large
def test_no_two_classes_share_a_name(classes):
    places = defaultdict(list)
    for path, node in classes:
        places[node.name].append(str(path))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_every_class_has_a_docstring(classes):
    assert [f"{path}: {node.name}" for path, node in classes if not ast.get_docstring(node)] == []


def test_every_module_has_a_docstring(modules):
    assert [str(path) for path, tree in modules.items() if not ast.get_docstring(tree)] == []


def test_every_folder_has_an_init_to_hold_its_docstring(modules):
    folders = {path.parent for path in modules}
    assert [str(each) for each in folders if each / "__init__.py" not in modules] == []


def test_no_failure_to_look_at_a_path_is_taken_for_its_absence(modules):
    """`file_kind` says why."""
    calls = [
        f"{path}:{node.lineno}"
        for path, tree in modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and not node.args
        if getattr(node.func, "attr", None) in ("exists", "is_file", "is_dir")
    ]
    assert calls == []


def test_no_folder_has_too_many_modules(modules):
    folders = [path.parent for path in modules if path.stem != "__init__"]
    assert {str(each) for each in folders if folders.count(each) > MAX_MODULES_PER_FOLDER} == set()
