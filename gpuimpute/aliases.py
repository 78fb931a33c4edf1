"""Where release 0.1.0 kept the classes that it pickled. Later pickles hold tags, and no paths.

The old modules are made when something imports them, so they cost nothing otherwise.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "blend": "imputation.stages.blend",
    "column_forests": "imputation.stages.column_forests",
    "compare": "imputation.scoring.compare",
    "helper": "imputation.stages.linear",
    "pooling": "uncertainty.pooling",
    "proximity_passes": "imputation.stages.proximity",
    "rough": "imputation.stages.rough",
    "work": "imputation.state",
}
_RENAMED = {"Helper": "LinearMixture", "Group": "ColumnGroup"}


class _OldModules:
    """An import hook for the modules of `gpuimpute.imputation` that have moved."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        moved = package == "gpuimpute.imputation" and module in _MOVED
        return ModuleSpec(name, self) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = vars(import_module(f"gpuimpute.{_MOVED[module.__name__.rpartition('.')[2]]}"))
        vars(module).update({name: item for name, item in home.items() if name[0] != "_"})
        vars(module).update({old: home[new] for old, new in _RENAMED.items() if new in home})


def install() -> None:
    sys.meta_path.append(_OldModules())
