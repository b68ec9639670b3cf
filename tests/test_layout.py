"""Tests mirror the package, and share code only through modules that hold no tests."""

import ast
from pathlib import Path

TESTS = Path(__file__).parent
PACKAGE = TESTS.parent / "outrider"
NOT_MIRRORS = {"benchmarks", "deploy", "gpu", "released", "server"}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module_or_a_conftest():
    forbidden = {"conftest", *(path.stem for path in TESTS.rglob("test_*.py"))}
    offences = [
        f"{path.relative_to(TESTS)} imports {name}"
        for path in TESTS.rglob("*.py")
        for name in imported_names(path)
        if forbidden.intersection(name.split("."))
    ]
    assert not offences, "move what they share to tests/support/"


def test_each_folder_of_tests_mirrors_one_of_the_package():
    folders = {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}
    assert {str(folder) for folder in folders if not (PACKAGE / folder).is_dir()} == NOT_MIRRORS
