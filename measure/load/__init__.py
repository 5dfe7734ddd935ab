"""A client for OpenAI-compatible servers, and the load generator."""
