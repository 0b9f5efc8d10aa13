"""The engine imports no higher package, and other packages use only its public interface."""

import ast
from importlib import import_module
from pathlib import Path

import grimp
import pytest

import bids_xai

ENGINE = "bids_xai.engine"
PUBLIC_MODULES = {ENGINE, f"{ENGINE}.kernels"}
PACKAGE_DIRECTORY = Path(bids_xai.__file__).parent


@pytest.fixture(scope="module")
def import_graph():
    return grimp.build_graph("bids_xai", cache_dir=None)


def test_engine_imports_only_errors_and_torch_compat(import_graph):
    dependencies = import_graph.find_upstream_modules(ENGINE, as_package=True)
    assert dependencies == {"bids_xai.errors", "bids_xai.torch_compat"}


def test_other_packages_import_only_public_modules(import_graph):
    engine_modules = import_graph.find_descendants(ENGINE) | {ENGINE}
    violations = {
        (importer, module)
        for module in engine_modules - PUBLIC_MODULES
        for importer in import_graph.find_modules_that_directly_import(module) - engine_modules
    }
    assert violations == set()


def test_other_packages_import_only_exported_names():
    imported_names = {
        (node.module, alias.name)
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if not path.is_relative_to(PACKAGE_DIRECTORY / "engine")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module in PUBLIC_MODULES
        for alias in node.names
    }
    exported_names = {
        (module, name) for module in PUBLIC_MODULES for name in import_module(module).__all__
    }
    assert imported_names
    assert imported_names <= exported_names


def test_engine_subpackages_import_only_lower_layers(import_graph):
    layers = [{"backends"}, {"graph"}, {"kernels"}, {"patch_layout", "memory"}, {"geometry"}]
    children = {f"{ENGINE}.{name}" for layer in layers for name in layer}
    assert children == import_graph.find_children(ENGINE)
    assert not import_graph.find_illegal_dependencies_for_layers(layers, containers={ENGINE})
