"""Fill the gaps in tables with random forests, and estimate accuracy, on a GPU or a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuimpute import aliases
from gpuimpute._version import __version__

if TYPE_CHECKING:  # what editors and type checkers see
    from gpuimpute.api import impute as impute
    from gpuimpute.api import load as load
    from gpuimpute.errors import DeviceError as DeviceError
    from gpuimpute.errors import GpuImputeError as GpuImputeError
    from gpuimpute.errors import GpuImputeWarning as GpuImputeWarning
    from gpuimpute.errors import InputError as InputError
    from gpuimpute.errors import MemoryLimitError as MemoryLimitError
    from gpuimpute.evaluation.estimate import estimate_accuracy as estimate_accuracy
    from gpuimpute.evaluation.estimate import select_model as select_model
    from gpuimpute.evaluation.results import AccuracyEstimate as AccuracyEstimate
    from gpuimpute.evaluation.results import ModelSelection as ModelSelection
    from gpuimpute.imputation.imputers import AutoImputer as AutoImputer
    from gpuimpute.imputation.imputers import ColumnwiseImputer as ColumnwiseImputer
    from gpuimpute.imputation.imputers import ProximityImputer as ProximityImputer
    from gpuimpute.imputation.imputers import RoughImputer as RoughImputer
    from gpuimpute.imputation.published import rf_impute as rf_impute
    from gpuimpute.imputation.published import rf_impute_semisupervised as rf_impute_semisupervised
    from gpuimpute.imputation.published import rf_impute_unsupervised as rf_impute_unsupervised
    from gpuimpute.imputation.published import rough_fix as rough_fix
    from gpuimpute.imputation.scoring.compare import compare_imputers as compare_imputers
    from gpuimpute.imputation.series.absent import add_absent_rows as add_absent_rows
    from gpuimpute.inspection.checks import inspect as inspect
    from gpuimpute.models.decision_tree import DecisionTreeClassifier as DecisionTreeClassifier
    from gpuimpute.models.naive_bayes import NaiveBayes as NaiveBayes
    from gpuimpute.models.random_forest import RandomForestClassifier as RandomForestClassifier
    from gpuimpute.models.random_forest import RandomForestRegressor as RandomForestRegressor
    from gpuimpute.proximity.matrix import proximity_matrix as proximity_matrix
    from gpuimpute.proximity.tools import outlier_scores as outlier_scores
    from gpuimpute.proximity.tools import proximity_map as proximity_map
    from gpuimpute.report.check import check_report as check_report
    from gpuimpute.report.curves import plot_calibration as plot_calibration
    from gpuimpute.report.curves import plot_roc as plot_roc
    from gpuimpute.report.draws import draws_report as draws_report
    from gpuimpute.report.draws import plot_traces as plot_traces
    from gpuimpute.report.evaluation import evaluate_report as evaluate_report
    from gpuimpute.report.page import impute_report as impute_report
    from gpuimpute.report.scores import plot_accuracy as plot_accuracy
    from gpuimpute.report.scores import plot_errors as plot_errors
    from gpuimpute.report.scores import plot_passes as plot_passes
    from gpuimpute.report.tables import plot_distributions as plot_distributions
    from gpuimpute.report.tables import plot_gaps as plot_gaps
    from gpuimpute.report.tables import plot_proximity_map as plot_proximity_map
    from gpuimpute.uncertainty.estimator import MultipleImputer as MultipleImputer
    from gpuimpute.uncertainty.explanation import explain_fills as explain_fills
    from gpuimpute.uncertainty.multiple import Draws as Draws
    from gpuimpute.uncertainty.multiple import multiple_impute as multiple_impute
    from gpuimpute.uncertainty.pooling import pool as pool

aliases.install()

# Names load on first use, so that `gpuimpute --help` imports neither Numba nor scikit-learn.
_HOMES = {
    "AutoImputer": "imputation.imputers",
    "ColumnwiseImputer": "imputation.imputers",
    "ProximityImputer": "imputation.imputers",
    "RoughImputer": "imputation.imputers",
    "impute": "api",
    "rough_fix": "imputation.published",
    "rf_impute": "imputation.published",
    "rf_impute_semisupervised": "imputation.published",
    "rf_impute_unsupervised": "imputation.published",
    "compare_imputers": "imputation.scoring.compare",
    "add_absent_rows": "imputation.series.absent",
    "load": "api",
    "inspect": "inspection.checks",
    "DeviceError": "errors",
    "GpuImputeError": "errors",
    "GpuImputeWarning": "errors",
    "InputError": "errors",
    "MemoryLimitError": "errors",
    "AccuracyEstimate": "evaluation.results",
    "ModelSelection": "evaluation.results",
    "estimate_accuracy": "evaluation.estimate",
    "select_model": "evaluation.estimate",
    "DecisionTreeClassifier": "models.decision_tree",
    "NaiveBayes": "models.naive_bayes",
    "RandomForestClassifier": "models.random_forest",
    "RandomForestRegressor": "models.random_forest",
    "pool": "uncertainty.pooling",
    "plot_accuracy": "report.scores",
    "plot_errors": "report.scores",
    "plot_passes": "report.scores",
    "plot_distributions": "report.tables",
    "plot_gaps": "report.tables",
    "plot_proximity_map": "report.tables",
    "plot_traces": "report.draws",
    "draws_report": "report.draws",
    "impute_report": "report.page",
    "evaluate_report": "report.evaluation",
    "plot_calibration": "report.curves",
    "plot_roc": "report.curves",
    "MultipleImputer": "uncertainty.estimator",
    "check_report": "report.check",
    "Draws": "uncertainty.multiple",
    "multiple_impute": "uncertainty.multiple",
    "explain_fills": "uncertainty.explanation",
    "proximity_matrix": "proximity.matrix",
    "outlier_scores": "proximity.tools",
    "proximity_map": "proximity.tools",
}

# The plots need an extra, so `import *` and `help` must not load them.
__all__ = ["__version__", *(name for name, home in _HOMES.items() if not home.startswith("report"))]


if not TYPE_CHECKING:  # or a misspelt name would pass for one of them

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gpuimpute' has no attribute {name!r}")
        return getattr(import_module(f"gpuimpute.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
