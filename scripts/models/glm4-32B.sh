HF_MODEL=zai-org/GLM-4-32B-0414
MODEL_ARGS=(
  --num-layers 61
  --hidden-size 6144
  --ffn-hidden-size 23040
  --num-attention-heads 48
  --group-query-attention
  --num-query-groups 2
  --kv-channels 128
  --vocab-size 151552
  --max-position-embeddings 32768
  --untie-embeddings-and-output-weights
  --swiglu
  --disable-bias-linear
  --normalization RMSNorm
  --norm-epsilon 1e-5
  --post-self-attn-layernorm
  --post-mlp-layernorm
  --position-embedding-type rope
  --rotary-percent 0.5
  --rotary-base 10000
  --rotary-interleaved
)
MODEL_CONFIG='{"model_type": "glm4", "attention_bias": false}'
