HF_MODEL=zai-org/GLM-4.5
MODEL_ARGS=(
  --num-layers 92
  --hidden-size 5120
  --ffn-hidden-size 12288
  --num-attention-heads 96
  --group-query-attention
  --num-query-groups 8
  --kv-channels 128
  --vocab-size 151552
  --max-position-embeddings 131072
  --add-qkv-bias
  --untie-embeddings-and-output-weights
  --qk-layernorm
  --swiglu
  --disable-bias-linear
  --normalization RMSNorm
  --norm-epsilon 1e-5
  --position-embedding-type rope
  --rotary-percent 0.5
  --rotary-base 1000000
  --num-experts 160
  --moe-ffn-hidden-size 1536
  --moe-shared-expert-intermediate-size 1536
  --moe-router-topk 8
  --moe-router-score-function sigmoid
  --moe-router-pre-softmax
  --moe-router-enable-expert-bias
  --moe-router-topk-scaling-factor 2.5
  --moe-router-num-groups 1
  --moe-router-group-topk 1
  --moe-layer-freq '[0]*3+[1]*89'
)
MODEL_CONFIG='{"model_type": "glm4_moe", "attention_bias": true, "use_qk_norm": true}'
