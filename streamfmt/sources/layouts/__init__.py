"""What the programs that make datasets leave on disk, and which of those files are data."""
