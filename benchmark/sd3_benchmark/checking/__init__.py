"""Test someone's copy of a script, and their environment, with short runs."""
