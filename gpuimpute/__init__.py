"""Fill the gaps in tables with random forests, and estimate accuracy, on a GPU or a CPU."""

from importlib import import_module
from typing import Any

from gpuimpute._version import __version__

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
    "load": "imputation.saving",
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
    "impute_report": "report.page",
    "evaluate_report": "report.page",
    "multiple_impute": "uncertainty.multiple",
    "explain_fills": "uncertainty.explanation",
    "proximity_matrix": "proximity.matrix",
    "outlier_scores": "proximity.tools",
    "proximity_map": "proximity.tools",
}

# The plots need an extra, so `import *` and `help` must not load them.
__all__ = ["__version__", *(name for name, home in _HOMES.items() if not home.startswith("report"))]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuimpute' has no attribute {name!r}")
    return getattr(import_module(f"gpuimpute.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
