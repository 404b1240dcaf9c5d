"""Stored values in the forms of Arrow and JSON."""
