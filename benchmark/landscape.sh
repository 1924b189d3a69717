#!/usr/bin/env bash
# The loss landscapes on MoveCar, for the paper's three pairs and each seed (by default one), after 20,000 steps.
# About 0.1 core-hours for each seed, estimated from docs/speed.md, and 50 MB of disk.
exec sd3-benchmark experiment landscape "$@"
