"""The inference engine. `longwatch.LLM` is its entry point."""
