"""The data loader, its state and its workers."""
