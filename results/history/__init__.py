"""The commit graph: what git says of it, and the order of commits."""
