#!/usr/bin/env bash
# The MoveCar study: five algorithms × 100 seeds, 20,000 steps each.
# About 13 core-hours, scaled from ten seeds, and 4 GB of disk.
name=movecar
source "$(dirname "$0")/common.sh"
train --algorithms ddpg sd2 td3 td3k sd3 --env-ids MoveCar-v0 --seeds {0..99} --total-timesteps 20000
analyse compare "$out" --solved 188
