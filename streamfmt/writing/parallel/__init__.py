"""The machinery of `optimize`: workers encode inputs into parts, and store bundles of them as chunks."""
