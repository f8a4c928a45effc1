"""The HTTP endpoint that an episode's agent can use in place of OpenAI or Anthropic. Each API has a file."""
