"""Documents of any length, read as sequences of one length."""
