"""AdamW and Muon, under Megatron's optimizer."""
