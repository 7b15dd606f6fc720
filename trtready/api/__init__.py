"""The commands as Python functions, one module for each. The command line calls them too."""
