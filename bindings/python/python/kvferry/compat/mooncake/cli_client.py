"""`kvferry node`, under Mooncake's name for it and with its default metadata server."""

import sys

from kvferry.__main__ import run


def main() -> int:
    return run(["mooncake-client", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
