"""Write a fitted imputer to a model file, and read it back.

An engine and the imputer that wraps it write the same file, which either can read.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

from gpuimpute._version import __version__
from gpuimpute.backend.types import MAX_TREES
from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.stages.base import Stage
from gpuimpute.imputation.stages.censoring import CensoredFill
from gpuimpute.imputation.stages.neighbours import Neighbours
from gpuimpute.imputation.state import ROUGH, Source
from gpuimpute.storage import checks
from gpuimpute.storage.container import MALFORMED, damaged, read_model, write_model
from gpuimpute.storage.packing import Packer, unpack
from gpuimpute.table.schema import portable_name
from gpuimpute.tags import class_of, tag_of, upgraded

# These parameters say how to compute, not what was learned, so no model file holds them.
_OF_THE_MACHINE = ("device", "n_jobs", "memory", "verbose")


def save_imputer(imputer: Any, path: str | os.PathLike[str]) -> None:
    """Write the parameters and the fitted attributes, under the imputer's tag."""
    (tag, version), packer = tag_of(imputer), Packer()
    parameters = imputer.get_params() | {"random_state": imputer.seed_, "rules": None}
    plain = {k: _plain(v) for k, v in parameters.items() if k not in _OF_THE_MACHINE}
    rules = imputer.description_.rules.written(imputer.schema_) or None
    model = {
        "written_by": __version__,
        "tag": re.sub(" engine$", " imputer", tag),
        "version": version,
        "parameters": plain | {"rules": rules},
        "fitted": {name: packer.pack(getattr(imputer, name)) for name in imputer.stored_attributes},
        "csv_styles": imputer.csv_styles_,
    }
    write_model(path, model, packer.arrays)


def load_imputer(path: str | os.PathLike[str], only_engine: bool = False) -> Any:
    """Return the stored imputer, or only its engine, which needs no scikit-learn."""
    model, arrays = read_model(path)
    try:
        engine_tag = re.sub(" imputer$", " engine", model["tag"])
        kind = class_of(engine_tag if only_engine else model["tag"])
        checks.require(model["tag"].endswith(" imputer"), "kind of model")
        imputer = kind(**{k: v for k, v in model["parameters"].items() if k not in _OF_THE_MACHINE})
        fitted = {name: unpack(item, arrays) for name, item in model["fitted"].items()}
        fitted = upgraded(kind, model["version"], fitted)
        for name in imputer.stored_attributes:
            # Unpacking gives a tuple for each list, and an imputer's own attributes are lists.
            item = fitted[name]
            setattr(imputer, name, list(item) if type(item) is tuple else item)
        if model["csv_styles"] is not None:
            imputer.csv_styles_ = dict(model["csv_styles"])
        checks.check_type(imputer.description_, Description)
        imputer.description_.check()
        checks.check_whole(imputer.seed_, 0, 2**32 - 1, "seed")
        imputer.after_loading()  # Each kind of imputer checks the rest of what it stores.
    except MALFORMED as error:
        raise damaged(os.fspath(path), f"its content is inconsistent ({error})") from error
    return imputer


def _plain(parameter: Any) -> Any:
    if isinstance(parameter, Iterable) and not isinstance(parameter, str):
        return [portable_name(item) for item in parameter]
    return portable_name(parameter)


def check_stages(imputer: Any) -> None:
    """Raise ValueError, naming the part, unless `transform` is safe to run."""
    description = imputer.description_
    checks.check_positions(imputer.indicated_, len(description.schema.columns), "indicated columns")
    checks.check_whole(getattr(imputer, "n_estimators", 1), 1, MAX_TREES, "n_estimators")
    checks.check_type(imputer.stages_, list)
    sources: set[Source] = set()
    for stage in imputer.stages_:
        checks.require(isinstance(stage, Stage) and sources >= set(stage.needs), "order of stages")
        stage.check(description.layout, sources)
        sources.update(stage.provides)

    # Censored columns have one stage, unless the rules hold their model, as in the second release.
    n_censored = [len(s.model.signs) for s in imputer.stages_ if isinstance(s, CensoredFill)]
    expected = [] if description.rules.censoring else description.rules.censored
    checks.require(n_censored == ([len(expected)] if expected else []), "censored columns")

    # The stages that take all rows at once come last.
    takes_all_rows = [stage.takes_all_rows for stage in imputer.stages_]
    checks.require(takes_all_rows == sorted(takes_all_rows), "order of stages")

    # Only a table with groups or times may have a stage of neighbours, and then only one. It has a
    # season exactly if the table has times.
    keys, neighbours = description.keys, [s for s in imputer.stages_ if isinstance(s, Neighbours)]
    has_time = [] if keys is None else [keys.time is not None]
    checks.require([s.season is not None for s in neighbours] in ([], has_time), "use of time")
    checks.require(neighbours or not any(takes_all_rows), "use of groups")
    checks.require(ROUGH in sources or not len(description.layout.n_levels), "first stage")
