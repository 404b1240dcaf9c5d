"""Everything that changes a stored dataset."""
