"""Time training beside other implementations."""
