from types import SimpleNamespace

WORD = "stock"


def build(args, context):
    if args.speculative_config:
        raise ValueError(f"The {WORD} model runner does not support this method.")
    model = SimpleNamespace(
        max_model_len=context,
        use_mla=False,
        dtype=SimpleNamespace(itemsize=2),
        get_num_kv_heads=lambda _: 8 // int(args.tensor_parallel_size or 1),
        get_head_size=lambda: 128,
        get_num_layers_by_block_type=lambda _: 32,
    )
    return SimpleNamespace(model_config=model, parallel_config=None, cache_config=SimpleNamespace(cache_dtype="auto"))
