"""Save a fitted imputer, and load it. Only the classes named here are ever built from a file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from gpuimpute._version import __version__
from gpuimpute.backend.types import Forest, LeafIndex, Mixture
from gpuimpute.errors import InputError
from gpuimpute.imputation.base import Imputer
from gpuimpute.imputation.imputers import METHODS
from gpuimpute.imputation.model_checks import check_model
from gpuimpute.imputation.stages.base import Layout
from gpuimpute.imputation.stages.blend import Blend
from gpuimpute.imputation.stages.column_forests import ColumnForests
from gpuimpute.imputation.stages.linear import Group, Helper
from gpuimpute.imputation.stages.proximity import ProximityFill, ProximityPass
from gpuimpute.imputation.stages.rough import RoughFix
from gpuimpute.models.binning import Binning
from gpuimpute.proximity.fill import Rule
from gpuimpute.storage.container import damaged, read_file, write_file
from gpuimpute.table import Schema
from gpuimpute.table.schema import portable_name

_STAGES = (RoughFix, Helper, ColumnForests, ProximityFill, Blend)
_PIECES = (Layout, Group, Mixture, Binning, Forest, LeafIndex, ProximityPass, Rule)
_CLASSES = {part.__name__: part for part in (*_STAGES, *_PIECES)}
_STATE = (
    "layout_",
    "filled_columns_",
    "indicated_",
    "stages_",
    "seed_",
    "n_iter_",
    "forest_",
    "device_",
)
# These describe a machine, not a model.
_NOT_STORED = ("device", "n_jobs", "memory", "verbose")


def save(imputer: Imputer, path: Any) -> None:
    """Write a fitted imputer to a path or URL, atomically."""
    check_is_fitted(imputer)
    method = next((name for name, kind in METHODS.items() if type(imputer) is kind), None)
    if method is None:
        raise InputError(f"a {type(imputer).__name__} has code of its own; store it with pickle")
    parameters = imputer.get_params() | {"random_state": imputer.seed_}
    arrays: dict[int, tuple[int, np.ndarray]] = {}
    labels = imputer.label_schema_
    model = {
        "written_by": __version__,
        "method": method,
        "parameters": {k: _plain(v) for k, v in parameters.items() if k not in _NOT_STORED},
        "schema": imputer.schema_.to_dict(),
        "label_schema": None if labels is None else labels.to_dict(),
        "state": {name: _pack(getattr(imputer, name), arrays) for name in _STATE},
        "errors": _pack_frame(imputer.errors_, arrays),
        "history": _pack_frame(imputer.history_, arrays),
        "csv_styles": getattr(imputer, "csv_styles_", None),
    }
    write_file(path, model, [array for _, array in arrays.values()])


def load(
    path: Any,
    *,
    device: str = "auto",
    n_jobs: int | None = None,
    memory: int | str | None = None,
) -> Imputer:
    """Read an imputer that `save` wrote, whatever device it was fitted on.

    Parameters
    ----------
    path : path or URL
    device, n_jobs, memory
        How it is to run here. They change no fill.

    Raises
    ------
    InputError
        If the file is foreign, damaged, inconsistent or of a newer format. No code in it is run.
    """
    model, arrays = read_file(path)
    try:
        imputer = _build(model, arrays)
        check_model(imputer)
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise damaged(os.fspath(path), f"its content is inconsistent ({error})") from error
    return imputer.set_params(device=device, n_jobs=n_jobs, memory=memory)


def _build(model: Any, arrays: list[np.ndarray]) -> Imputer:
    parameters = {k: v for k, v in model["parameters"].items() if k not in _NOT_STORED}
    imputer = METHODS[model["method"]](**parameters)
    imputer.schema_ = Schema.from_dict(model["schema"])
    labels = model["label_schema"]
    imputer.label_schema_ = None if labels is None else Schema.from_dict(labels)
    for name in _STATE:
        value = _unpack(model["state"][name], arrays)
        setattr(imputer, name, list(value) if isinstance(value, tuple) else value)
    imputer.errors_ = _unpack_frame(model["errors"], arrays).set_axis(imputer._filled_names())
    imputer.history_ = _unpack_frame(model["history"], arrays).rename_axis("pass")
    if model["csv_styles"] is not None:
        imputer.csv_styles_ = dict(model["csv_styles"])
    return imputer


def _plain(parameter: Any) -> Any:
    if isinstance(parameter, Iterable) and not isinstance(parameter, str):
        return [portable_name(item) for item in parameter]
    return portable_name(parameter)


def _pack(item: Any, arrays: dict[int, tuple[int, np.ndarray]]) -> Any:
    """Turn a nest of dataclasses into JSON's types. An array that is shared is stored once."""
    if isinstance(item, np.ndarray):
        return {"array": arrays.setdefault(id(item), (len(arrays), item))[0]}
    if dataclasses.is_dataclass(item):
        if _CLASSES.get(type(item).__name__) is not type(item):
            raise TypeError(f"the model format has no {type(item).__name__}")
        parts = {f.name: _pack(getattr(item, f.name), arrays) for f in dataclasses.fields(item)}
        return {"class": type(item).__name__, "fields": parts}
    if isinstance(item, list | tuple):
        return [_pack(part, arrays) for part in item]
    return item.item() if isinstance(item, np.generic) else item


def _unpack(item: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(item, list):
        return tuple(_unpack(part, arrays) for part in item)
    if not isinstance(item, dict):
        return item
    if "array" in item:
        return arrays[item["array"]]
    return _CLASSES[item["class"]](**{k: _unpack(v, arrays) for k, v in item["fields"].items()})


def _pack_frame(frame: pd.DataFrame, arrays: dict[int, tuple[int, np.ndarray]]) -> dict[Any, Any]:
    return {
        name: _pack(column.to_numpy() if column.dtype.kind in "fi" else column.tolist(), arrays)
        for name, column in frame.items()
    }


def _unpack_frame(columns: dict[str, Any], arrays: list[np.ndarray]) -> pd.DataFrame:
    return pd.DataFrame({name: _unpack(column, arrays) for name, column in columns.items()})
