"""Benchmark headtally against its alternatives. See docs/performance.md."""

from suite.command import main

if __name__ == "__main__":
    main()
