"""Keep the old names of modules and classes working, so that old pickles still open.

A pickle names a class by its module and its name. Classes under `tags.stored` are pickled by tag
instead, and can move freely. Any other class that is pickled needs a line in `OLD_NAMES` when it is
moved or renamed. An old name costs nothing until something asks for it.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# A name is "module" or "module:Class", below `gpuimpute`. A module that moved takes its classes
# with it.
OLD_NAMES = {
    "imputation.base:Imputer": "imputation.transformer:Imputer",
    "imputation.blend": "imputation.stages.blend",
    "imputation.column_forests": "imputation.stages.column_forests",
    "imputation.compare": "imputation.scoring.compare",
    "imputation.helper": "imputation.stages.linear",
    "imputation.helper:Group": "imputation.stages.linear:ColumnGroup",
    "imputation.helper:Helper": "imputation.stages.linear:LinearMixture",
    "imputation.pooling": "uncertainty.pooling",
    "imputation.proximity_passes": "imputation.stages.proximity",
    "imputation.rough": "imputation.stages.rough",
    "imputation.work": "imputation.state",
    "inspection.sample:Finding": "inspection.finding:Finding",
}


def _look_up(module: str, attribute: str) -> Any:
    """Return what an attribute that `module` no longer has is called today."""
    if f"{module}:{attribute}" in OLD_NAMES:
        home, attribute = OLD_NAMES[f"{module}:{attribute}"].split(":")
    elif module in OLD_NAMES and not attribute.startswith("__"):
        home = OLD_NAMES[module]
    else:
        raise AttributeError(f"module 'gpuimpute.{module}' has no attribute {attribute!r}")
    return getattr(import_module(f"gpuimpute.{home}"), attribute)


class _OldNameLoader(SourceFileLoader):
    """Runs a module's file, if it still has one, and gives the module its old names."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = partial(_look_up, self.name.removeprefix("gpuimpute."))


class _OldNameFinder:
    """An import hook for the modules that `OLD_NAMES` mentions."""

    modules = frozenset("gpuimpute." + name.partition(":")[0] for name in OLD_NAMES)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _OldNameLoader(name, spec.origin or "")
        return spec


def install() -> None:
    sys.meta_path.insert(0, _OldNameFinder())
