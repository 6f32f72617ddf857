"""`kvferry metadata-server`, under Mooncake's name for it."""

import sys

from kvferry.__main__ import run


def main() -> int:
    return run(["metadata-server", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
