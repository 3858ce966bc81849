"""The optimizers other than DeepSpeed's own AdamW: libraries' updates, applied to ZeRO's flat shards."""
