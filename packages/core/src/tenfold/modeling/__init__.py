"""Stock transformers models on packed tokens: loading, LoRA, FSDP, attention backends and the LM head."""
