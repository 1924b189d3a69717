#!/usr/bin/env bash
# The loss landscapes on MoveCar, for the paper's three pairs and each seed (by default one), after 20,000 steps.
# About 0.1 core-hours for each seed, estimated from docs/speed.md, and 50 MB of disk.
name=landscape
source "$(dirname "$0")/common.sh"
train --algorithms ddpg sd2 td3 td3k sd3 --env-ids MoveCar-v0 --seeds 0 --total-timesteps 20000
for pair in ddpg:sd2 td3:sd3 td3k:sd3; do
    for baseline in "$out"/*__"${pair%:*}"__seed*; do
        run=${baseline##*/}
        analyse landscape "$baseline" "$out/${run/__${pair%:*}__/__${pair#*:}__}" --out "$figures/$run"
    done
done
