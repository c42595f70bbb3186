"""Path rules: enumeration, counting, and the features that they give."""
