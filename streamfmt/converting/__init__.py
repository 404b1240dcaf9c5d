"""`streamfmt convert`: writes the samples of raw input to a dataset."""
