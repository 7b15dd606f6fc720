"""The rules, one module for each family. Every module here is found and loaded."""
