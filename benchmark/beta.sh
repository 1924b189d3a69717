#!/usr/bin/env bash
# SD3 on Hopper at six values of β × 5 seeds, a million steps each.
# About 90 core-hours, estimated from docs/speed.md, and 4 GB of disk.
exec sd3-benchmark experiment beta "$@"
