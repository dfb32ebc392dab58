"""OpenAI's HTTP API in front of an engine, for `warploom serve`. Private."""
