"""The paged KV cache (as in PagedAttention): which pages each sequence holds, and prefix caching."""
