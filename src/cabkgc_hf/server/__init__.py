"""The web application behind `cabkgc explore` (HTML pages and JSON) and `cabkgc serve` (JSON)."""
