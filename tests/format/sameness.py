"""Equality that also compares types, at every depth."""

import json

from spec.vectors.tools.notation import notate


def assert_same(read, written):
    """As JSON, in which true is not 1. The order of str keys is left out."""
    assert json.dumps(notate(read), sort_keys=True) == json.dumps(notate(written), sort_keys=True)
