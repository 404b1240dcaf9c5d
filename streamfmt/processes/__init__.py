"""What the loader's workers and those of `optimize` share: pickling, messages, lifetime and cores."""
