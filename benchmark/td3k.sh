#!/usr/bin/env bash
# TD3-K against SD3, which tells the softmax from the K samples: 8 environments × 5 seeds, a million steps each.
# About 450 core-hours, estimated from docs/speed.md, and 45 GB of disk, nearly all of it checkpoint.pt.
name=td3k
source "$(dirname "$0")/common.sh"
train --algorithms td3k sd3 --env-ids "${paper_envs[@]}" --seeds {0..4}
analyse compare "$out" --smooth
