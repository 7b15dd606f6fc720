"""The release number, which the packaging metadata reads too."""

__version__ = "0.1.0"
