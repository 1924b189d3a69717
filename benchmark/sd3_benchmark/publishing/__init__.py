"""Publish runs in wandb, and reports on them."""
