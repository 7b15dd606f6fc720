"""`python -m trtready`."""

from trtready.cli import main

main()
