"""Train a grid of runs, on this machine or on SLURM."""
