"""Decoders, which turn stored images, sounds and videos into arrays."""
