"""``python -m contractile`` is the ``contractile`` command."""

from contractile.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
