"""A node that takes Mooncake's settings, and serves its REST API."""

import sys

from kvferry.__main__ import run


def sync_main() -> int:
    return run(["store-service", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(sync_main())
