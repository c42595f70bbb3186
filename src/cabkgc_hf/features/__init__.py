"""Graph features of candidate answers, and the extractors that compute them."""
