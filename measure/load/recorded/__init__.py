"""The user's own traffic: a dataset of prompts and chats, or a trace of lengths and times."""
