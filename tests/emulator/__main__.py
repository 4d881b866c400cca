"""Runs a command under the address and undefined-behaviour sanitizers."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)
    from emulator import sanitizer_environment

    os.execvpe(sys.argv[1], sys.argv[1:], sanitizer_environment())
