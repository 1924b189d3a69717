#!/usr/bin/env bash
# SD3 on Hopper at six values of β × 5 seeds, a million steps each.
# About 200 core-hours, estimated from docs/speed.md, and 4 GB of disk.
name=beta
source "$(dirname "$0")/common.sh"
train --algorithms sd3 --env-ids Hopper-v4 --seeds {0..4} --sweep beta 0 0.005 0.05 0.5 5 500
analyse compare "$out" --smooth
