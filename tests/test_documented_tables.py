"""docs/outputs.md lists every table that the command writes."""

import ast
import re
from pathlib import Path

import bids_xai
from bids_xai.outputs.phenotype_sources import TABLE_NAME

PACKAGE = Path(bids_xai.__file__).parent
DOCUMENT = (Path(__file__).parents[1] / "docs/outputs.md").read_text()
NAME_ARGUMENT_INDEX_BY_FUNCTION = {
    "get_table_path": 0,
    "get_cohort_table_path": 1,
    "_save_table": 1,
}


def get_literal_suffix(node):
    """Return a string literal's value or an f-string's final literal part, else None."""
    if isinstance(node, ast.JoinedStr):
        node = node.values[-1]
    return node.value if isinstance(node, ast.Constant) else None


def list_keys(node):
    """Return the key nodes of a dict literal, or of a tuple of (key, value) pairs."""
    if isinstance(node, ast.Dict):
        return node.keys
    if isinstance(node, ast.Tuple):
        return [pair.elts[0] for pair in node.elts if isinstance(pair, ast.Tuple)]
    return []


def list_name_nodes(node):
    """Return the expressions that `node` uses as table names."""
    match node:
        case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function)) if (
            function in NAME_ARGUMENT_INDEX_BY_FUNCTION
        ):
            return [node.args[NAME_ARGUMENT_INDEX_BY_FUNCTION[function]]]
        case ast.keyword(arg="tables"):
            return list_keys(node.value)
        case ast.FunctionDef(name="build_summary_tables"):
            return list_keys(node.body[-1].value)
        case ast.For() if "get_table_path" in ast.unparse(node):
            return [key for child in ast.walk(node.iter) for key in list_keys(child)]
    return []


def find_table_names():
    """Return the last part of each table's file name in the source, without `.tsv`."""
    names = {TABLE_NAME, *re.findall(r'(\w+)\.tsv"', (PACKAGE / "outputs/names.py").read_text())}
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text()
        if not re.search(r"table_path|tables=|build_summary_tables", source):
            continue
        for node in ast.walk(ast.parse(source)):
            names.update(filter(None, map(get_literal_suffix, list_name_nodes(node))))
    return {name.removeprefix("_") for name in names}


def test_every_table_name_in_the_source_is_documented():
    names = find_table_names()
    # One name for each way in which the source gives one.
    assert names >= {"controls", "regiontests", "review", "baselines", "subgroups", "predictions"}
    assert {name for name in names if not re.search(rf"[`_-]{name}\.tsv`", DOCUMENT)} == set()
