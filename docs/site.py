"""MkDocs hooks for the pages that are not in this folder: two READMEs, and the API reference."""

import re
from pathlib import Path

from mkdocs.structure.files import File

import gpuimpute

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    pages = {
        "index.md": (ROOT / "README.md").read_text(encoding="utf-8"),
        "examples.md": (ROOT / "examples" / "README.md").read_text(encoding="utf-8"),
        "reference.md": _reference(),
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown, **_):
    """Links are written for the repository. On the site, all the pages lie side by side."""
    markdown = re.sub(r"\]\((\.\./)?examples/README\.md", "](examples.md", markdown)
    markdown = markdown.replace("](../README.md", "](index.md")
    return re.sub(r"\]\((\.\./)?docs/", "](", markdown)


def _reference():
    lines = ["# API reference", "Every name is an attribute of `gpuimpute`."]
    for name in sorted(gpuimpute._HOMES, key=str.lower):
        lines.append(f"::: {getattr(gpuimpute, name).__module__}.{name}")
    return "\n\n".join(lines)
