"""The layers of the source tree: each uses only those before it."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = (
    "include/moesaic",
    "src/core",
    "src/cpu",
    "src/cuda",
    "src/shared",
    "src/ops",
    "src/layers",
    "src/torch",
)
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def layer(file):
    """The file's place in LAYERS, or None."""
    return next((place for place, folder in enumerate(LAYERS) if file.is_relative_to(folder)), None)


def family(file):
    return file.parts[2] if file.is_relative_to("src/ops") else None


def included_files(root, file):
    """The files of this project that `file` includes, however their paths are spelled."""
    for name in INCLUDE.findall((root / file).read_text()):
        for folder in (file.parent, "include", "src"):
            if (path := root / folder / name).is_file():
                yield path.resolve().relative_to(root.resolve())
                break


def may_include(file, header):
    if family(file) and family(header):
        return family(file) == family(header)
    return layer(header) is not None and layer(header) <= layer(file)


def include_violations(root):
    for path in sorted([*root.glob("include/**/*.*"), *root.glob("src/**/*.*")]):
        file = path.relative_to(root)
        if layer(file) is None:
            yield f"{file} is in no layer"
            continue
        for header in included_files(root, file):
            if not may_include(file, header):
                yield f"{file} includes {header}"


def uses_top_package(node, package, submodules):
    """Whether an import statement in `package` binds `moesaic`, or a name that its `__init__` defines."""
    if isinstance(node, ast.Import):
        bound = [alias.name if alias.asname else alias.name.partition(".")[0] for alias in node.names]
        return "moesaic" in bound
    source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
    return source == "moesaic" and any(alias.name not in submodules for alias in node.names)


def import_violations(root):
    top = root / "python/moesaic"
    submodules = {path.stem for path in top.iterdir()}
    for path in sorted([*top.glob("nn/**/*.py"), *top.glob("integrations/**/*.py")]):
        package = ".".join(path.parent.relative_to(top.parent).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and uses_top_package(node, package, submodules):
                yield f"{path.relative_to(root)}: {ast.unparse(node)}"


def test_a_folder_includes_only_earlier_layers_and_its_own_family():
    assert list(include_violations(ROOT)) == []


def test_modules_and_integrations_do_not_import_the_package_that_imports_them():
    assert list(import_violations(ROOT)) == []


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("file", "include", "allowed"),
    [
        ("src/core/a.cpp", '"cpu/simd.h"', False),
        ("src/core/a.cpp", "<cpu/simd.h>", False),
        ("include/moesaic/a.h", '"cpu/simd.h"', False),
        ("src/ops/vocab/a.cpp", '"ops/mhc/plan.h"', False),
        ("src/ops/vocab/cpu/a.cpp", '"../../mhc/plan.h"', False),
        ("src/misc/a.cpp", "<vector>", False),
        ("src/ops/mhc/cpu/a.cpp", '"ops/mhc/plan.h"', True),
        ("src/ops/mhc/cpu/a.cpp", '"cpu/simd.h"', True),
        ("src/layers/a.cpp", '"ops/mhc/plan.h"', True),
    ],
)
def test_the_rule_for_includes(file, include, allowed, tmp_path):
    write_tree(tmp_path, {"src/cpu/simd.h": "", "src/ops/mhc/plan.h": "", file: f"#include {include}\n"})
    assert len(list(include_violations(tmp_path))) == (0 if allowed else 1)


@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("import moesaic", False),
        ("import moesaic._ops", False),
        ("from moesaic import route", False),
        ("def f():\n    from .. import route", False),
        ("from moesaic import _ops", True),
        ("from .._ops import route", True),
    ],
)
def test_the_rule_for_imports(statement, allowed, tmp_path):
    write_tree(tmp_path / "python/moesaic", {"_ops/__init__.py": "", "nn/a.py": statement})
    assert len(list(import_violations(tmp_path))) == (0 if allowed else 1)
