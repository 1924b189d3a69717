#!/usr/bin/env bash
# Value bias on Hopper: DDPG, SD2, Deterministic SAC, TD3 and SD3 × 5 seeds, a million steps each.
# About 70 core-hours, estimated from docs/speed.md, and 5 GB of disk.
name=bias
source "$(dirname "$0")/common.sh"
steps=$(given --total-timesteps 1000000 | tr -cd 0-9)
grid=(--env-ids Hopper-v4 --seeds {0..4} --snapshot-frequency $(((10#$steps + 19) / 20)))
train "${grid[@]}" --algorithms ddpg sd2 td3 sd3
if [[ -z $(given --algorithms "") ]]; then
    train "${grid[@]}" --algorithms sd2 --operator logsumexp --beta 5 --out "$out/logsumexp"
fi
analyse bias "$out"
