"""The processes that execute the cells of our own suites."""
