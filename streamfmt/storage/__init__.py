"""Access to files and object stores, with retries."""
