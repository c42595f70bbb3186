"""Query parsing, graph snapshots, and the contexts H_c and R_c that the retrievers read."""
