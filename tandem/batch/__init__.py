"""From scored samples to what the ranks compute: shards for the replicas, and their micro-batches."""
