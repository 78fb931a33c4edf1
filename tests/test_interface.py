"""What `help`, editors and type checkers see of each public name."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import pytest

import gpuimpute as gi

DOCUMENTED = [name for name, home in gi._HOMES.items() if home.startswith(("imputation", "api"))]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_docstring_has_every_parameter_and_a_working_example(name):
    item = getattr(gi, name)
    text = inspect.getdoc(item)
    headings = " ".join(line.split(" : ")[0] for line in text.splitlines() if line[:1] != " ")
    assert set(inspect.signature(item).parameters) <= set(re.findall(r"\w+", headings))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


def test_type_checkers_see_the_names_that_load_lazily():
    tree = ast.parse(Path(gi.__file__).read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    seen = {alias.name: line.module for line in block.body for alias in line.names}
    assert seen == {name: f"gpuimpute.{home}" for name, home in gi._HOMES.items()}
    assert Path(gi.__file__).with_name("py.typed").exists()


@pytest.mark.parametrize(
    "name", [name for name in gi.__all__ if inspect.isfunction(getattr(gi, name))]
)
def test_every_function_refuses_an_unknown_option_alike(name):
    function, table = getattr(gi, name), [[1.0, 2.0], [None, 3.0], [2.0, 5.0], [4.0, 1.0]]
    needed = {"X": table, "y": [0, 1, 0, 1], "candidates": {"forest": "forest"}}
    parameters = inspect.signature(function).parameters
    with pytest.raises(gi.InputError, match="has no option 'n_tres'; it has "):
        function(**{key: needed[key] for key in parameters if key in needed}, n_tres=3)
