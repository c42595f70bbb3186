"""The explorer's pages. Each is rendered on the server, and its URL holds all of its state."""
