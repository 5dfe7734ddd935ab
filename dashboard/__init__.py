"""Shows results in a browser, or as one HTML file. Never imports torch."""
