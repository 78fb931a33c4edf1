"""Every imputer, set small enough for a quick test."""

import warnings

import pytest

import gpuimpute as gi

SETTINGS = {
    "RoughImputer": {},
    "ProximityImputer": {"n_estimators": 15, "max_iter": 2},
    "ColumnwiseImputer": {"n_estimators": 8, "max_iter": 2},
    "AutoImputer": {"n_estimators": 8, "max_iter": 2},
}


def maker(name):
    def make(**options):
        return getattr(gi, name)(**{"random_state": 0, "n_jobs": 1, **SETTINGS[name], **options})

    return make


def quietly(function, *args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gi.GpuImputeWarning)
        return function(*args)


every_imputer = pytest.mark.parametrize("make", list(map(maker, SETTINGS)), ids=list(SETTINGS))
every_forest = pytest.mark.parametrize(
    "make", [maker(name) for name in list(SETTINGS)[1:]], ids=list(SETTINGS)[1:]
)
