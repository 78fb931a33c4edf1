"""Every flag, rule key and public name is in the manual, and every page is on the site."""

import re

import pytest
from typer.main import get_command

import gpuimpute as gi
from gpuimpute.cli.app import app
from gpuimpute.rules.written import _READERS
from tests.test_docs import PAGES, ROOT

# Only text in backticks counts, because names such as `pool` and `min` are also ordinary words.
CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)


def unmentioned(names, pages=PAGES):
    spans = (span for page in pages for span in CODE.findall(page.read_text(encoding="utf-8")))
    return sorted(set(names) - set(re.findall(r"[\w-]+", " ".join(spans))))


def flags_of(command):
    names = (name for each in command.params for name in (*each.opts, *each.secondary_opts))
    return [name for name in names if name.startswith("-")]


@pytest.mark.parametrize("name", get_command(app).commands)
def test_every_flag_is_in_the_manual(name):
    root = get_command(app)
    flags = flags_of(root.commands[name])
    assert flags and unmentioned([name, *flags, *flags_of(root)]) == []


def test_every_rule_key_is_on_the_page_of_rules():
    assert unmentioned(_READERS, [ROOT / "docs" / "rules.md"]) == []


def test_every_public_name_is_in_the_manual():
    assert unmentioned(gi._HOMES) == []


def test_a_name_outside_backticks_or_within_a_longer_one_does_not_count(tmp_path):
    (page := tmp_path / "page.md").write_text("pool `--skip-rows` `gi.load(path)`")
    assert unmentioned(["pool", "--skip", "load"], [page]) == ["--skip", "pool"]


def test_every_page_is_in_the_navigation_of_the_site():
    listed = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert [page.name for page in PAGES[1:] if page.name not in listed] == []
