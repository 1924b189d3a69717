#!/usr/bin/env bash
# The MoveCar study: five algorithms × 100 seeds, 20,000 steps each.
# About 7 core-hours, estimated from docs/speed.md, and 4 GB of disk.
exec sd3-benchmark experiment movecar "$@"
