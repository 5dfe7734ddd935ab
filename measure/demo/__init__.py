"""`longwatch demo`, and the faults that it and the trials in scripts/ plant in the engine."""
