"""The cache of downloads that a machine's processes share."""
