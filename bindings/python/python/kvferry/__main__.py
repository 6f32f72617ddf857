"""The `kvferry` program."""

import signal
import sys

from . import _native


def main() -> int:
    return run(sys.argv[1:])


def run(arguments: list[str]) -> int:
    # Python's own handler would wait for the native code to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Not `-m kvferry`, which would prefer a folder of that name in the working directory.
    again = "import sys; sys.path = [folder for folder in sys.path if folder]\n"
    again += "from kvferry.__main__ import main; sys.exit(main())"
    return _native.run_program([sys.executable, "-c", again], arguments)


if __name__ == "__main__":
    sys.exit(main())
