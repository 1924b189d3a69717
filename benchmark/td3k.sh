#!/usr/bin/env bash
# TD3-K against SD3, which tells the softmax from the K samples: 8 environments × 5 seeds, a million steps each.
# About 240 core-hours, estimated from docs/speed.md, and 45 GB of disk, nearly all of it checkpoint.pt.
exec sd3-benchmark experiment td3k "$@"
