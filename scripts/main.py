"""Where the `towline` command starts."""

import signal
import sys


def main() -> None:
    try:
        from .app import run  # here, so that Ctrl-C during the imports shows no traceback

        run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
