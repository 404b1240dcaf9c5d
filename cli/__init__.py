"""The `streamfmt` command."""
