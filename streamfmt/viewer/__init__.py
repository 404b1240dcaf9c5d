"""Shows samples as a self-contained HTML page, for `streamfmt show` and for notebooks."""
