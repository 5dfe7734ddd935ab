"""The engine behind an OpenAI-compatible HTTP API. Only the fork server and its worker import torch."""
