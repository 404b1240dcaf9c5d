"""Access to files and object stores, retries, and the block cache."""
