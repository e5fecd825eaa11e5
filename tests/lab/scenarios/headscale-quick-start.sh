#!/usr/bin/env bash
# The README's quick start, on real Headscale.
LAB_CONTROL=headscale exec bash "$(dirname "$0")/quick-start.sh"
