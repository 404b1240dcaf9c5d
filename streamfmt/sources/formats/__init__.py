"""One reader for each format of raw input."""
