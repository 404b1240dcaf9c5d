"""The features by which Hugging Face's `datasets` gives Arrow columns a meaning."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

_IMAGE = {"_type": "Image"}


def of(schema: Any) -> dict[str, Any]:
    """Return the features that an Arrow schema records for its columns, or those that their names suggest."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError):
        return {"image": _IMAGE, "img": _IMAGE, "images": [_IMAGE]}


def type_of(feature: Any) -> Any:
    """Return a name such as "Image", or None for a struct."""
    return feature.get("_type") if isinstance(feature, dict) else None


def of_items(feature: Any) -> Any:
    """Return the feature of a list's items."""
    if isinstance(feature, list):
        return feature[0] if feature else None
    return feature.get("feature") if isinstance(feature, dict) else None


def class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """Return the names behind each column of labels. A field of a struct is called "column.field"."""
    return dict(_settings(features, "ClassLabel", "names"))


def legends(features: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Return the dataset's classes, and what else its metadata should keep of the features."""
    labels = class_names(features)
    plain = [name for name in labels if type_of(features.get(name)) == "ClassLabel"]
    main = None
    if "label" in plain:
        main = "label"
    elif len(plain) == 1:
        main = plain[0]
    metadata: dict[str, Any] = {"column_classes": labels} if labels.keys() - {main} else {}
    if rates := dict(_settings(features, "Audio", "sampling_rate")):
        metadata["sampling_rates"] = rates
    return labels[main] if main else [], metadata


def _settings(features: dict[str, Any], wanted: str, key: str) -> Iterator[tuple[str, Any]]:
    """Yield the place of each feature of one type, however deep it lies, and its value for `key`."""
    for name, feature in features.items():
        while isinstance(feature, list) or type_of(feature) in ("List", "LargeList", "Sequence"):
            feature = of_items(feature)
        if type_of(feature) == wanted and feature.get(key):
            yield name, feature[key]
        elif isinstance(feature, dict) and type_of(feature) is None:
            yield from ((f"{name}.{field}", value) for field, value in _settings(feature, wanted, key))
