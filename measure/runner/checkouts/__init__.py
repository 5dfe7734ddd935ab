"""The asv project, and the environments in which its commits are checked out."""
