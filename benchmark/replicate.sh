#!/usr/bin/env bash
# SD3 and TD3 on the paper's eight tasks for 105,000 or 205,000 steps, and one run of SD3 on Hopper-v4 for a million.
# About 20 core-hours, estimated from docs/speed.md.
exec sd3-benchmark experiment replicate "$@"
