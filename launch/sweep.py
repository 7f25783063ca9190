"""Runs a sweep: python launch/sweep.py SWEEP [KEY=VALUE]..."""

import sys

from dkd.cli.app import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
