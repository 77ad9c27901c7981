"""Plain torch on a CPU, which every other backend builds on."""


class Plain:
    label = "CPU"
    collectives = "gloo"
    has_own_memory = False  # apart from the host's
    # It does a batch's work no faster than each row's, so small steps suit it.
    is_compute_bound = True

    # The process, once it has imported its libraries.
    runtime_bytes = 0.6e9
    # Hidden states that wait for a later pass may take this much.
    held_states_bytes = 2e9

    # A matmul needs so many rows to run at full speed.
    matmul_rows = 1024
    # Elementwise work goes in blocks of so many numbers, which stay in the cache.
    elementwise_block = 2**19
    # Tensors the size of a matmul's result that a loss on it holds at once.
    loss_copies = 2
    # Under a mask, attention takes so many queries at a time.
    attention_queries = 256
    # Its kernel works through every key, masked or not. So it pays to leave out those that no query sees.
    drops_hidden_keys = True
    # For up to so many queries, the plain formula is sooner done than a fused kernel.
    few_queries = 1
    # A server's text is read so many tokens at a time, while it writes the rest.
    overlapped_tokens = 768
