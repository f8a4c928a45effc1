HF_MODEL=google/gemma-3-4b-it
MODEL_ARGS=(
  --num-layers 34
  --hidden-size 2560
  --ffn-hidden-size 10240
  --num-attention-heads 8
  --group-query-attention
  --num-query-groups 4
  --kv-channels 256
  --vocab-size 262208
  --max-position-embeddings 131072
  --qk-layernorm
  --disable-bias-linear
  --normalization RMSNorm
  --norm-epsilon 1e-6
  --apply-layernorm-1p
  --post-self-attn-layernorm
  --post-mlp-layernorm
  --position-embedding-type linear
  --rotary-base 1000000
  --rotary-scaling-factor 8
)
MODEL_CONFIG='{
  "model_type": "gemma3",
  "text_config": {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
  "vision_config": {"hidden_size": 1152, "image_size": 896, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27, "patch_size": 14, "vision_use_head": false}
}'
