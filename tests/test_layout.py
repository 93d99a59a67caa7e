"""The package keeps to the table of imports in docs/architecture.md."""

import ast
import re

from tests.scripts import ROOT

PACKAGE = ROOT / "aloader"


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                if name.startswith("aloader."):
                    yield name.split(".")[1]


def test_each_part_imports_only_what_it_may():
    page = (ROOT / "docs/architecture.md").read_text()
    open_to_all = set(re.findall(r"`(\w+)`", re.search(r"(.*) are open to all", page)[1]))
    allowed = {
        folder: {folder, *re.findall(r"`(\w+)`", others)}
        for folder, others in re.findall(r"^\| `(\w+)/` \|.*\|(.*)\|$", page, re.M)
    } | {f"{name}.py": set() for name in open_to_all}
    assert {"engine", "order", "errors.py"} <= allowed.keys()
    broken = [
        (str(path.relative_to(PACKAGE)), name)
        for part, others in allowed.items()
        for path in [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(part)]
        if path.is_file()
        for name in imported_by(path)
        if name not in others | open_to_all
    ]
    assert broken == []
