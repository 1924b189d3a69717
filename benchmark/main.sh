#!/usr/bin/env bash
# The paper's benchmark: 8 environments × DDPG, TD3, SAC and SD3 × 5 seeds, a million steps each.
# About 280 core-hours, estimated from docs/speed.md, and 90 GB of disk, nearly all of it checkpoint.pt.
exec sd3-benchmark experiment main "$@"
