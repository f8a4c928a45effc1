"""What a run is, and what plug-ins import. Nothing here needs Ray, Megatron or SGLang."""
