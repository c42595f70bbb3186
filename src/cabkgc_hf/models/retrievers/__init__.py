"""Retrievers. A module of this package registers one by subclassing `Retriever`."""
