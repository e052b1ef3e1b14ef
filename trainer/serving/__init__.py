"""OpenAI's HTTP protocol, over the scheduler that decodes files."""
