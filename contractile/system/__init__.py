"""Every call that differs between operating systems, one job to a module.

The rest of the package is the same on Linux and macOS. It imports this first, so that
on Windows the message below comes before any obscure failure.
"""

import sys

if sys.platform == "win32":
    raise ImportError(
        "contractile does not run on Windows itself, only on Linux and macOS. Use WSL, "
        "the Windows Subsystem for Linux: run 'wsl --install', and install contractile "
        "there"
    )
