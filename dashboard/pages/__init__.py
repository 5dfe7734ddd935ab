"""The pages. Each is a function of a snapshot and a view, and knows nothing of the app or of callbacks."""

from longwatch.dashboard.pages import compare, history, load, needle, regressions, runs, scaling

# In the order of the menu.
PAGES = (regressions.PAGE, history.PAGE, scaling.PAGE, load.PAGE, needle.PAGE, compare.PAGE, runs.PAGE)
