"""LoRA adapters: their tensors, and PEFT's files."""
