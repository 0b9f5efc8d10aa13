"""The import graph is layered between packages and acyclic between modules."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import bids_xai
from bids_xai.core.modality import MODALITIES
from bids_xai.explain.dispatch import PATCH_FUNCTIONS, load_gradient_function
from bids_xai.explain.methods import METHODS
from bids_xai.simulate.cohort import create_simulator
from bids_xai.workflows.scan.preprocess import load_pipeline_class

PACKAGE = Path(bids_xai.__file__).parent
LAYERS = [
    "__main__",
    "api",
    "cli",
    "workflows",
    {"reports", "execution", "training", "simulate"},
    "anatomy",
    {"outputs", "preprocess"},
    {"evaluation", "dataset", "space"},
    "explain",
    "models",
    "engine",
    "core",
    {"files", "settings", "torch_compat"},
    "errors",
]
"""Each layer may import only the layers after it."""
MODULES_WITH_LOCAL_IMPORTS = {
    "cli/main.py",
    "execution/jobs.py",
    "explain/dispatch.py",
    "models/public_files.py",
    "models/qiu2022.py",
    "reports/rendering.py",
    "simulate/cohort.py",
    "workflows/demo.py",
    "workflows/reports_only.py",
    "workflows/run.py",
    "workflows/scan/dispatch.py",
    "workflows/scan/preprocess.py",
}
"""These modules import from bids_xai inside a function, to reduce start-up time."""
TREES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


@pytest.fixture(scope="module")
def graph():
    """grimp sees every form of import: relative, aliased, local and under TYPE_CHECKING."""
    return grimp.build_graph("bids_xai", cache_dir=None)


def test_packages_import_only_lower_layers(graph):
    names = [{layer} if isinstance(layer, str) else layer for layer in LAYERS]
    assert {f"bids_xai.{name}" for name in set().union(*names)} == graph.find_children("bids_xai")
    assert not graph.find_illegal_dependencies_for_layers(names, containers={"bids_xai"})


def test_import_graph_is_acyclic(graph):
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(TREES)


def test_graph_includes_function_level_imports(graph):
    assert graph.direct_import_exists(
        importer="bids_xai.workflows.run", imported="bids_xai.workflows.group_level"
    )


def test_only_listed_modules_have_function_level_imports():
    actual = {
        path.relative_to(PACKAGE).as_posix()
        for path, tree in TREES.items()
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Import | ast.ImportFrom) and "bids_xai" in ast.unparse(node)
    }
    assert actual == MODULES_WITH_LOCAL_IMPORTS


def test_only_package_root_imports_by_string():
    """The import graph cannot see such imports."""
    actual = {
        path.relative_to(PACKAGE).as_posix()
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(("import_module", "resolve_name", "__import__"))
    }
    assert actual == {"__init__.py"}


def test_typed_exports_match_runtime_exports():
    typed_exports = {
        alias.name: node.module
        for node in ast.walk(TREES[PACKAGE / "__init__.py"])
        if isinstance(node, ast.ImportFrom) and node.module.startswith("bids_xai")
        for alias in node.names
    }
    assert typed_exports == {name: getattr(bids_xai, name).__module__ for name in bids_xai.__all__}
    assert all(getattr(bids_xai, name) for name in dir(bids_xai))


def test_every_method_has_a_function():
    assert set(PATCH_FUNCTIONS) == {name for name, method in METHODS.items() if method.by_patch}
    for name in METHODS.keys() - PATCH_FUNCTIONS.keys():
        assert callable(load_gradient_function(name))


@pytest.mark.parametrize("modality", MODALITIES)
def test_every_modality_has_a_pipeline_and_a_simulator(modality):
    assert callable(load_pipeline_class(modality))
    assert create_simulator(modality).ground_truth_mask


def test_class_and_modality_literals_occur_only_in_defining_modules():
    defining_modules = {"task.py", "phenotype_parsing.py", "qiu2022.py", "modality.py"}
    violations = {
        path.relative_to(PACKAGE).as_posix()
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in ("AD", "CN", *MODALITIES)
        if path.name not in defining_modules and path.parent.name != "simulate"
    }
    assert violations == set()
