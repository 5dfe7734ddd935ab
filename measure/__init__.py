"""Everything that produces measurements. `recording` stores them, and `process` runs the children that take them."""
