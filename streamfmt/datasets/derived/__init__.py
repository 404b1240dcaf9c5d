"""New datasets that are written from a view, by `save` and `compute`."""
