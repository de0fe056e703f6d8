"""Rewrites docs/api.md from the signatures and docstrings of the public names."""

import ast
import dataclasses
import importlib
import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ("", ".nn", ".rl", ".integrations.transformers", ".integrations.trl", ".compat")
OPENING = """# API

`scripts/update_api.py` writes this page from the docstrings. The [other pages](../README.md#pages) have the
examples and the details. `moesaic.reference` has each operation in plain PyTorch, and the C++ API is
described in its [headers](../include/moesaic)."""


def signature(item: Any) -> str:
    """Without annotations, which would double its length."""
    parameters = [each for name, each in inspect.signature(item).parameters.items() if name != "self"]
    plain = [each.replace(annotation=each.empty) for each in parameters]
    return str(inspect.Signature(plain)).replace("'", '"')


def methods(cls: type) -> Iterator[tuple[str, Any]]:
    for name, member in vars(cls).items():
        if inspect.isfunction(member) and member.__doc__ and not name.startswith("_"):
            yield name, member


def fields(cls: type) -> Iterator[str]:
    """Python keeps no field's docstring, so they are read from the source."""
    [definition] = ast.parse(inspect.getsource(cls)).body
    for node, following in itertools.pairwise([*definition.body, None]):
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            text = f" — {following.value.value}" if isinstance(following, ast.Expr) else ""
            yield f"- `{node.target.id}`{text}"


def entry(name: str, item: Any) -> Iterator[str]:
    if not item.__doc__:
        raise SystemExit(f"{name} has no docstring")
    yield f"### {name}"
    is_record = dataclasses.is_dataclass(item) or hasattr(item, "_fields")
    if not is_record:
        yield f"`{name}{signature(item)}`"
    yield inspect.cleandoc(item.__doc__)
    if is_record:
        yield "\n".join(fields(item))
    for method_name, method in methods(item) if inspect.isclass(item) else ():
        yield f"`.{method_name}{signature(method)}`: {inspect.cleandoc(method.__doc__)}"


def page() -> str:
    parts, seen = [OPENING], set()
    for suffix in MODULES:
        module = importlib.import_module(f"moesaic{suffix}")
        parts.append(f"## {module.__name__}")
        for name in module.__all__:
            if not inspect.ismodule(item := getattr(module, name)) and item not in seen:
                seen.add(item)
                parts += entry(name, item)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
