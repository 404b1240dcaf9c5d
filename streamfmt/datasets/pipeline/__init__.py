"""The way from an order to batches: spans of steps, reading ahead, decoding and collating."""
