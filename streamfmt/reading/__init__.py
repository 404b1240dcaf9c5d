"""Reading stored samples from a store, with no torch and no order."""
