"""Values, segments, blocks and the index: bytes in, bytes out."""
