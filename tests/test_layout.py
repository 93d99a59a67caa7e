"""The package keeps to the table of imports in docs/architecture.md, and to one name a thing."""

import ast
import graphlib
import re
from collections import Counter

from tests.scripts import ROOT

PACKAGE = ROOT / "aloader"
MODULES = {
    str(path.relative_to(PACKAGE).as_posix()): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """The package's own files, also those imported in a function or only for type checkers."""
    for node in ast.walk(MODULES[module]):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
            top, *parts = name.split(".")
            stems = ["/".join(parts[:depth]) for depth in range(len(parts), 0, -1)]
            files = [stem + ending for stem in stems for ending in (".py", "/__init__.py")]
            if top == "aloader":
                yield next((file for file in files if file in MODULES), "__init__.py")


def test_each_part_imports_only_what_it_may():
    page = (ROOT / "docs/architecture.md").read_text()
    named = re.compile(r"`([\w./]+)`").findall
    open_to_all = named(re.search(r"(?s)\n\n([^|]*)\sare open to all", page)[1])
    allowed = {
        part: [part, *named(others)]
        for part, others in re.findall(r"^\| `([\w/]+/)` \|.*\|(.*)\|$", page, re.M)
    } | {part: [] for part in open_to_all}
    assert {"engine/", "order/", "datasets/index/", "errors.py"} <= allowed.keys()
    broken = [
        (module, other)
        for module in MODULES
        if (part := max(filter(module.startswith, allowed), key=len, default=None))
        for other in imported_by(module)
        if not other.startswith((*allowed[part], *open_to_all))
    ]
    assert broken == []


def test_only_integrations_import_a_training_framework_or_an_integration():
    def reaches_out(module):
        nodes = [n for n in ast.walk(MODULES[module]) if isinstance(n, ast.Import | ast.ImportFrom)]
        names = [getattr(node, "module", alias.name) for node in nodes for alias in node.names]
        outside = r"accelerate|(pytorch_)?lightning|timm|transformers|aloader\.integrations"
        return any(re.match(outside, name) for name in names)

    assert {module.split("/")[0] for module in filter(reaches_out, MODULES)} == {"integrations"}


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imported_by(module)) for module in MODULES if module != "__init__.py"}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for module, tree in MODULES.items()
        if not module.endswith("/windows.py")  # It mirrors the file for the other systems.
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []
