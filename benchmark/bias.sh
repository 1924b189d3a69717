#!/usr/bin/env bash
# Value bias on Hopper: DDPG, SD2, Deterministic SAC, TD3 and SD3 × 5 seeds, a million steps each.
# About 35 core-hours, estimated from docs/speed.md, and 5 GB of disk.
exec sd3-benchmark experiment bias "$@"
