"""`longwatch explain`: profiles two commits on one cell, and finds the functions that grew."""
