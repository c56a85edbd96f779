"""OpenAI's requests to jobs, and answers to its responses."""
