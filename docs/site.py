"""MkDocs hooks for the pages that are not in this folder: two READMEs, and the API reference."""

import inspect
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
    pages = (page for page in (ROOT / "docs").glob("*.md") if page.name != "architecture.md")
    manual = "".join(page.read_text(encoding="utf-8") for page in pages)
    taught = set(re.findall(r"[`.]([a-z]\w*)(?=[`(])", manual))
    lines = ["# API reference", "Every name is an attribute of `gpuimpute`."]
    for name in sorted(gpuimpute._HOMES, key=str.lower):
        item = getattr(gpuimpute, name)
        members = _methods(item, taught) or "false"
        lines.append(f"::: {item.__module__}.{name}\n    options:\n      members: {members}")
    return "\n\n".join(lines)


def _methods(item, taught):
    """A class's methods that the manual teaches. The others serve the package's own layers."""
    methods = inspect.getmembers(item, inspect.isfunction) if inspect.isclass(item) else []
    return [name for name, method in methods if name in taught and method.__doc__]
