"""Load trained agents, play them and study them."""
