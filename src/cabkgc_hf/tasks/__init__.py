"""The public task functions: the Python function behind each `cabkgc` command."""
