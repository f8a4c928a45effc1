"""Everything that changes Megatron at run time: the CPU adapter, and workarounds for its faults."""
