"""The HTTP edge: OpenAI's routes and our own."""
