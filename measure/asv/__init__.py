"""What touches asv: its plugin, its environments and its results."""
