"""Turn numbers into tables and figures, and write them."""
