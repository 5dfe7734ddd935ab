"""The needle test as a command: jobs, the result file and the heatmap."""
