"""A chunked, compressed, indexed dataset format and streaming loader for PyTorch."""

__version__ = "0.1.0"
