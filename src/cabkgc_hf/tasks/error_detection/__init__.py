"""Error detection for `audit`: features, error probabilities and counter-evidence."""
