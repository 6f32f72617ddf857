"""`kvferry master`, under Mooncake's name for it."""

import sys

from kvferry.__main__ import run


def main() -> int:
    return run(["master", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
