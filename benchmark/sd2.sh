#!/usr/bin/env bash
# SD2 against DDPG: 8 environments × 5 seeds, a million steps each.
# About 85 core-hours, estimated from docs/speed.md, and 45 GB of disk, nearly all of it checkpoint.pt.
exec sd3-benchmark experiment sd2 "$@"
