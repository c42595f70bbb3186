"""Editors that write a corrected copy of a user's own files, in their own formats."""
