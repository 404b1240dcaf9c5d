"""Text of any encoding, cut into records: lines, CSV rows and JSON values."""
