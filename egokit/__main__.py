"""`python -m egokit`, for launchers that start a module."""

from egokit.cli import main

main()
