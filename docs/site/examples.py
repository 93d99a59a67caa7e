"""A MkDocs hook that gives each program in examples/ a page.

The manual links to the programs' files, which works in a checkout. On the site, those links lead
to these pages.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel


def on_files(files: Files, config: MkDocsConfig) -> None:
    unlisted = InclusionLevel.NOT_IN_NAV
    for path in sorted(Path(config.docs_dir).with_name("examples").glob("*.py")):
        page = f"# `examples/{path.name}`\n\n````python\n{path.read_text('utf-8')}````\n"
        name = f"examples/{path.stem}.md"
        files.append(File.generated(config, name, content=page, inclusion=unlisted))


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)
