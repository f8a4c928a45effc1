"""What Tandem knows about a model without loading it."""
