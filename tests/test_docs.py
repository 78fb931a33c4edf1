"""The examples in the README and under docs/ run, and their links lead somewhere.

A page's ``python`` and ``sh`` blocks run in order, in a folder that holds examples/.
``<!-- not run -->`` on the line before a block leaves it out.
"""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from gpuimpute.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^(?P<skip> *<!-- not run -->\n+)?(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


def examples(page):
    """Return the language, first line number and text of each block to run."""
    text = page.read_text(encoding="utf-8")
    return [
        (
            block["language"],
            text.count("\n", 0, block.start("code")) + 1,
            re.sub(f"(?m)^{block['indent']}", "", block["code"]),
        )
        for block in BLOCK.finditer(text)
        if block["language"] in ("python", "sh") and not block["skip"]
    ]


def run_shell(code):
    assert not re.search(r"\bpip install\b|\bpytest\b", code), "mark this block <!-- not run -->"
    commands = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    commands = [words for words in commands if words]
    if re.search(r"[|<>;&$*`]", code) or any(words[0] != "gpuimpute" for words in commands):
        path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        shell = ["bash", "-e", "-o", "pipefail", "-c", code]
        subprocess.run(shell, env={**os.environ, "PATH": path}, check=True)
        return
    # Plain commands run in this process, which saves seconds of imports each.
    for words in commands:
        with pytest.raises(SystemExit) as stop:
            main(words[1:])
        assert not stop.value.code, shlex.join(words)


def run_example(page, language, line, code, names):
    if language == "python":
        # The padding makes a traceback point at the page's own line.
        exec(compile("\n" * (line - 1) + code, page, "exec"), names)
    else:
        run_shell(code)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {"__name__": "__main__"}
    for language, line, code in examples(page):
        run_example(page, language, line, code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", re.sub(r"`[^`\n]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_only_unmarked_python_and_sh_blocks_are_examples(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```text\nno\n```\n<!-- not run -->\n```sh\nno\n```\n- Do\n   ```python\n   yes\n   ```\n"
    )
    assert examples(page) == [("python", 10, "yes\n")]


@pytest.mark.parametrize("code", ["gpuimpute no-such-command", "false | cat"])
def test_a_failing_example_is_noticed(code):
    with pytest.raises((AssertionError, subprocess.CalledProcessError)):
        run_shell(code)
