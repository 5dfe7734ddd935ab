"""The commit graph: what git says of it, the order of stored commits, and the commit that a user means."""
