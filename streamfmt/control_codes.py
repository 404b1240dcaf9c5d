"""Shows control codes as text, so that stored words cannot steer a terminal or a page."""

from __future__ import annotations

import re

# Control codes other than a tab and a line's end, the codes that reverse text, and bytes that are no text.
_CONTROL_CODES = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def without_codes(text: str) -> str:
    """Return `text` with its control codes escaped. Tabs and line breaks stay."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)
