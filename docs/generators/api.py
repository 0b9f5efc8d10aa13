"""The API reference, generated from the docstrings of `bids_xai.__all__`."""

import inspect

import bids_xai


def generate_api() -> str:
    """Return autodoc directives for the exported names, and for the classes that they return."""
    exports = {f"bids_xai.{name}": getattr(bids_xai, name) for name in sorted(bids_xai.__all__)}
    functions = {name: value for name, value in exports.items() if not inspect.isclass(value)}
    classes = {name: value for name, value in exports.items() if inspect.isclass(value)}
    for function in functions.values():
        result_type = inspect.get_annotations(function, eval_str=True).get("return")
        if _is_api_class(result_type) and result_type not in classes.values():
            classes[f"{result_type.__module__}.{result_type.__name__}"] = result_type
    function_directives = [f".. autofunction:: {name}" for name in functions]
    class_directives = [_format_class(name, value) for name, value in classes.items()]
    return "\n".join(
        [
            _format_section("Functions", function_directives),
            _format_section("Classes", class_directives),
        ]
    )


def _is_api_class(value: object) -> bool:
    return inspect.isclass(value) and value.__module__.startswith("bids_xai.api.")


def _format_class(name: str, value: type) -> str:
    """Return the directive of a class. It lists all fields, unless the docstring lists them."""
    directive = f".. autoclass:: {name}\n   :members:"
    has_attributes_section = "Attributes:" in (value.__doc__ or "")
    return directive if has_attributes_section else f"{directive}\n   :undoc-members:"


def _format_section(title: str, directives: list[str]) -> str:
    """Return a Markdown section that embeds the reStructuredText `directives`."""
    return "\n".join([f"## {title}", "```{eval-rst}", "\n\n".join(directives), "```"])
