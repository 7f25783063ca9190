"""Builds a recipe's cache: accelerate launch launch/cache.py RECIPE [KEY=VALUE]..."""

import sys

from dkd.cli.app import main

if __name__ == "__main__":
    # The launcher has started the ranks, so dkd starts none of its own.
    main(["cache", "--ranks=1", *sys.argv[1:]])
