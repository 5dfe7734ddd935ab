"""Times the engine beside other engines."""
