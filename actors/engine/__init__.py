"""The embedded engine: a small server on transformers' models that speaks SGLang's protocol."""
