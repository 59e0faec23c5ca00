"""RMSNorm, which the decoder and the vLLM plugin run between GEMMs."""
