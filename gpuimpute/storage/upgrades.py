"""Rewrite the header of an older model file in today's form. Each class upgrades its own fields."""

from __future__ import annotations

from typing import Any

_TAGS_OF_VERSION_1 = {
    "Binning": "binning",
    "Blend": "blend",
    "ColumnForests": "column forests",
    "Forest": "forest",
    "Group": "column group",
    "Helper": "linear mixture",
    "Layout": "layout",
    "LeafIndex": "leaf index",
    "Mixture": "mixture",
    "ProximityFill": "proximity fill",
    "ProximityPass": "proximity pass",
    "RoughFix": "rough fix",
    "Rule": "donor rule",
}


def upgrade_header(version: int, model: dict[str, Any]) -> dict[str, Any]:
    if version > 1:
        return model
    labels = model["label_schema"]
    fitted = {name: _with_tags(item) for name, item in model["state"].items()}
    fitted |= {
        "schema_": {"schema": model["schema"]},
        "label_schema_": labels and {"schema": labels},
    }
    fitted |= {"errors_": {"frame": model["errors"]}, "history_": {"frame": model["history"]}}
    return model | {"tag": f"{model['method']} imputer", "version": 1, "fitted": fitted}


def _with_tags(item: Any) -> Any:
    if isinstance(item, list):
        return [_with_tags(part) for part in item]
    if not isinstance(item, dict) or "class" not in item:
        return item
    fields = {name: _with_tags(part) for name, part in item["fields"].items()}
    return {"tag": _TAGS_OF_VERSION_1[item["class"]], "version": 1, "fields": fields}
