HF_MODEL=zai-org/GLM-4-9B-0414
MODEL_ARGS=(
  --num-layers 40
  --hidden-size 4096
  --ffn-hidden-size 13696
  --num-attention-heads 32
  --group-query-attention
  --num-query-groups 2
  --kv-channels 128
  --vocab-size 151552
  --max-position-embeddings 32768
  --add-qkv-bias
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
MODEL_CONFIG='{"model_type": "glm4", "attention_bias": true}'
