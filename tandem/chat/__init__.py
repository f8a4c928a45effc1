"""Between conversations and tokens: a model's tokenizer and chat template."""
